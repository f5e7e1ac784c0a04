// Shows a group's episodes. groups.py defines the fields of a group.

const BRIEF_TOKENS = 24; // of each context, until its episode is opened

// Colourings. Each has the keys of its legend, and a function that gives the colour of a segment's token.

function chosenColouring(groups) {
  const choice = byId("colour").value;
  if (choice === "logprob") return logprobColouring();
  if (choice === "mask") return maskColouring();
  return versionColouring(groups);
}

function logprobColouring() {
  const colour = (logprob) => tint(ORANGE, 0.7 * (1 - Math.exp(logprob / 2)));
  return {
    tokenColour: (segment, index) => colour(segment.logprobs[index]),
    legend: [0, -1, -3, -8].map((logprob) => legendKey(colour(logprob), `${logprob}`)),
  };
}

function maskColouring() {
  const colour = (mask) => (mask ? tint(GREEN, 0.35) : "transparent");
  return {
    tokenColour: (segment, index) => colour(segment.mask[index]),
    legend: [legendKey(colour(1), "trains"), legendKey(colour(0), "masked")],
  };
}

function versionColouring(groups) {
  const segments = groups.flatMap((group) => group.episodes).flatMap((episode) => episode.segments);
  const distinct = new Set(segments.flatMap((segment) => [...new Set(segment.versions)]));
  const versions = [...distinct].filter((version) => version >= 0).sort((a, b) => a - b);
  const colour = (version) => tint(paletteColour(versions.indexOf(version)), 0.35);
  return {
    tokenColour: (segment, index) => colour(segment.versions[index]),
    legend: versions.map((version) => legendKey(colour(version), `v${version}`)),
  };
}

// One group's episodes

/** Shows the tokens from `start` to `end`, which the model did not sample. Unless `whole`, only the last few. */
function contextView(group, segment, start, end, whole) {
  function textUpTo(to, briefTokens) {
    const from = whole ? start : Math.max(start, to - briefTokens);
    const ellipsis = from > start ? "… " : "";
    return ellipsis + segment.pieces.slice(from, to).join("");
  }

  const children = [];
  const images = segment.images.filter(([imageStart]) => start <= imageStart && imageStart < end);
  for (const [imageStart, imageEnd, number] of images) {
    children.push(textUpTo(imageStart, 0));
    children.push(html("img", { src: group.images[number], alt: `an image of ${imageEnd - imageStart} tokens` }));
    start = imageEnd;
  }
  children.push(textUpTo(end, BRIEF_TOKENS));
  return html("div", { class: "tokens context" }, children);
}

function turnViews(segment, turn, colouring, whole) {
  const tokens = segment.pieces.slice(turn.start, turn.end).map((piece, offset) => {
    const index = turn.start + offset;
    const title = `log-prob ${segment.logprobs[index]}, version ${segment.versions[index]}, mask ${segment.mask[index]}`;
    return html("span", { style: `background: ${colouring.tokenColour(segment, index)}`, title }, piece);
  });
  const facts = [`turn ${turn.number}`, `${tokens.length} tokens`, turn.finish.replace("_", " ")];
  if (whole) facts.push(`reward ${formatNumber(turn.reward)}`);
  return [
    html("p", { class: "note turn" }, facts.join(" · ")),
    html("div", { class: "tokens reply" }, tokens),
    ...turn.calls.map((call) => html("div", { class: "tokens call" }, call)),
  ];
}

function segmentViews(group, segment, colouring, whole) {
  const views = [];
  const turns = [...segment.turns].sort((a, b) => a.start - b.start);
  let shown = 0;
  for (const turn of turns) {
    if (turn.start > shown) views.push(contextView(group, segment, shown, turn.start, whole));
    views.push(...turnViews(segment, turn, colouring, whole));
    shown = turn.end;
  }
  if (shown < segment.pieces.length) views.push(contextView(group, segment, shown, segment.pieces.length, whole));
  return views;
}

/** Shows an episode under a button that opens and closes it. */
function episodeView(group, episode, colouring) {
  const isOpen = Boolean(episode.open);
  const player = episode.player ? `${episode.player}: ` : "";
  const reward = html("b", {}, `${player}reward ${formatNumber(episode.reward)}`);
  const button = html("button", { "aria-expanded": isOpen }, reward, html("span", { class: "note" }, episode.stop));
  const view = html("article", { class: isOpen ? "open" : "" }, button);
  if (isOpen) view.append(html("p", { class: "note id" }, episode.id));
  if (isOpen && episode.info) view.append(html("div", { class: "tokens context" }, `info ${episode.info}`));
  const count = episode.segments.length;
  episode.segments.forEach((segment, index) => {
    if (count > 1) view.append(html("p", { class: "segment" }, `segment ${index + 1} of ${count}`));
    view.append(...segmentViews(group, segment, colouring, isOpen));
  });

  button.onclick = () => {
    episode.open = !isOpen;
    const redrawn = episodeView(group, episode, colouring);
    view.replaceWith(redrawn);
    redrawn.firstChild.focus();
  };
  return view;
}

function failureView(failure) {
  const heading = html("b", {}, `failed: ${failure.reason}`);
  const id = html("p", { class: "note id" }, failure.id);
  return html("article", { class: "failed" }, heading, id, html("div", { class: "tokens" }, failure.error));
}

function describeOutcome(group) {
  if (group.purpose === "eval") return `evaluated at step ${group.step}`;
  if (group.dropped) return `dropped in step ${group.step}: ${group.dropped}`;
  return group.step ? `trained in step ${group.step}` : "not trained";
}

function describeGroup(group) {
  const hiddenEpisodes = group.rewards.length - group.episodes.length;
  return joinFacts([
    describeOutcome(group),
    group.label !== null && `label ${group.label}`,
    group.rewards.length && `mean reward ${formatNumber(mean(group.rewards))}`,
    group.source,
    hiddenEpisodes && `${hiddenEpisodes} more episodes are too long to show`,
  ]);
}

/** Fills the main panel with a group, or with its prompt in all evaluations. With null it empties the panel. */
function showGroup(run, group) {
  for (const id of ["colour", "across"]) byId(id).onchange = () => showGroup(run, group);
  byId("title").textContent = group ? visible(group.prompt) : "No group matches";
  for (const id of ["facts", "legend", "episodes"]) byId(id).replaceChildren();
  const isHeldOut = group?.purpose === "eval";
  byId("across-choice").hidden = !isHeldOut;
  if (!group) return;

  const isAcross = isHeldOut && byId("across").checked;
  const groups = isAcross ? run.groups.filter((other) => other.heldOut === group.heldOut) : [group];
  const colouring = chosenColouring(groups);
  byId("facts").textContent = visible(isAcross ? `${groups.length} evaluations` : `${describeGroup(group)} · ${group.id}`);
  byId("legend").append(...colouring.legend);
  for (const each of groups) {
    if (isAcross) byId("episodes").append(html("h3", {}, describeGroup(each)));
    byId("episodes").append(...each.episodes.map((episode) => episodeView(each, episode, colouring)));
    byId("episodes").append(...each.failed.map(failureView));
  }
}
