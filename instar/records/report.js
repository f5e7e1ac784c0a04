// Draws the data that report.py packs into the page. report_groups.py defines the fields of a group.
// The run's text reaches the page only as text nodes and attributes, never as markup.
"use strict";

const PALETTE = ["#2563eb", "#ea7317", "#14a37f", "#a855f7", "#e11d74", "#8a8f98"];
const GREEN = "#14a37f";
const ORANGE = "#f97316";

// Each chart's title, and the names of the curves that it shows.
const CHARTS = [
  ["Reward", /^(unfiltered_)?reward($|\/)/],
  ["Evaluation", /^eval_(reward($|\/)|pass)/],
  ["Reward of each player", /^(eval_)?player_reward\//],
  ["Reward functions, unweighted", /^(eval_)?reward_parts\//],
  ["Sampled tokens in an episode", /^length$/],
  ["Where the time goes, in seconds", /_seconds$/],
  ["Lag, in versions", /lag$/],
  ["Log-prob gap", /_gap$/],
  ["Gated share", /^gated/],
  ["Gradient norm", /^grad_norm$/],
  ["Supervised loss", /^sft_loss$/],
];
const CHART = { width: 320, height: 116, labelY: 113 };
const PLOT = { left: 44, right: 312, top: 8, bottom: 100 }; // the area inside a chart's axes
const MAX_MARKED_POINTS = 12; // a longer curve is a plain line

// The filter for each choice in the "Which groups" menu.
const KINDS = {
  all: () => true,
  trained: (group) => group.purpose === "train" && group.step !== null && !group.dropped,
  dropped: (group) => group.dropped,
  eval: (group) => group.purpose === "eval",
  mixed: (group) => group.mixed,
  failed: (group) => group.failed.length,
};
const BRIEF_TOKENS = 24; // of each context, until its episode is opened
const MAX_REWARD_DOTS = 16;
const SCROLL_MARGIN = 60; // pixels above the chosen group in the list

// Numbers, colours and elements

function byId(id) {
  return document.getElementById(id);
}

function formatNumber(value) {
  if (value && Math.abs(value) < 0.01) return value.toExponential(1);
  const rounded = Number(value).toPrecision(3);
  return String(Number(rounded)); // without trailing zeros
}

function mean(values) {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

/** Returns the lowest and the highest value. Math.min(...values) would fail on a long list. */
function extent(values) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return [low, high];
}

/** Joins the facts that apply. One that does not is false, null, 0 or empty. */
function joinFacts(facts) {
  return facts.filter(Boolean).join(" · ");
}

function paletteColour(index) {
  return PALETTE[index % PALETTE.length];
}

function tint(colour, share) {
  return `color-mix(in srgb, ${colour} ${Math.round(100 * share)}%, transparent)`;
}

/** Escapes control characters and direction marks, which would hide or reorder what the model wrote. */
function visible(text) {
  return text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

/** Gives a node its attributes and children. A child is a node, a string or a list of those; falsy ones are skipped. */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) {
    if (child) node.append(typeof child === "string" ? visible(child) : child);
  }
  return node;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function swatch(colour) {
  return html("i", { style: `background: ${colour}` });
}

function legendKey(colour, text) {
  return html("span", { class: "key" }, swatch(colour), text);
}

// Charts. A curve has a name, and points of the form [step, value].

function chart(title, curves) {
  const points = curves.flatMap((curve) => curve.points);
  const [firstStep, lastStep] = extent(points.map(([step]) => step));
  const picture = plot(title, curves, firstStep, lastStep);
  const legend = html("p", { class: "note" });
  const caption = html("figcaption", {}, title);

  function showValuesAt(step) {
    legend.replaceChildren();
    curves.forEach((curve, index) => {
      const label = curve.name.replace(/^eval_|_seconds$|_gap$/, "").replace("_", " ");
      const [, value] = nearestPoint(curve, step);
      legend.append(legendKey(paletteColour(index), `${label} ${formatNumber(value)}`), " ");
    });
    const [nearestStep] = nearestPoint(curves[0], step);
    const note = step === lastStep ? "" : ` at step ${nearestStep}`;
    caption.replaceChildren(title, html("span", { class: "note" }, note));
  }

  picture.onmousemove = (event) => {
    const x = (event.offsetX * CHART.width) / picture.clientWidth;
    showValuesAt(firstStep + ((x - PLOT.left) * (lastStep - firstStep)) / (PLOT.right - PLOT.left));
  };
  picture.onmouseleave = () => showValuesAt(lastStep);
  showValuesAt(lastStep);
  return html("figure", {}, caption, picture, legend);
}

function plot(title, curves, firstStep, lastStep) {
  const values = curves.flatMap((curve) => curve.points).map(([, value]) => value);
  const [low, high] = extent([0, ...values]);
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * (step - firstStep)) / (lastStep - firstStep || 1);
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - low)) / (high - low || 1);

  const picture = svg("svg", { viewBox: `0 0 ${CHART.width} ${CHART.height}`, role: "img", "aria-label": title });
  for (const value of new Set([low, (low + high) / 2, high])) {
    picture.append(svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }));
    picture.append(svg("text", { x: PLOT.left - 5, y: y(value) + 3, "text-anchor": "end" }, formatNumber(value)));
  }
  picture.append(svg("text", { x: PLOT.left, y: CHART.labelY }, `step ${firstStep}`));
  picture.append(svg("text", { x: PLOT.right, y: CHART.labelY, "text-anchor": "end" }, `${lastStep}`));
  curves.forEach((curve, index) => {
    const colour = paletteColour(index);
    const corners = curve.points.map(([step, value]) => `${x(step)},${y(value)}`);
    picture.append(svg("polyline", { stroke: colour, points: corners.join(" ") }));
    if (curve.points.length > MAX_MARKED_POINTS) return;
    for (const [step, value] of curve.points) {
      picture.append(svg("circle", { cx: x(step), cy: y(value), r: 2.5, fill: colour }));
    }
  });
  return picture;
}

function nearestPoint(curve, step) {
  let nearest = curve.points[0];
  for (const point of curve.points) {
    if (Math.abs(point[0] - step) < Math.abs(nearest[0] - step)) nearest = point;
  }
  return nearest;
}

// Colourings. Each has the keys of its legend, and a function that gives the colour of a segment's token.

function chosenColouring(group) {
  const choice = byId("colour").value;
  if (choice === "logprob") return logprobColouring();
  if (choice === "mask") return maskColouring();
  return versionColouring(group);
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

function versionColouring(group) {
  const segments = group.episodes.flatMap((episode) => episode.segments);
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
  return html("article", { class: "failed" }, heading, html("div", { class: "tokens" }, failure.error));
}

function describeOutcome(group) {
  if (group.purpose === "eval") return `evaluated at step ${group.step}`;
  if (group.dropped) return `dropped in step ${group.step}: ${group.dropped}`;
  return group.step ? `trained in step ${group.step}` : "not trained";
}

/** Fills the main panel with a group, or with null empties it. */
function showGroup(group) {
  byId("colour").onchange = () => showGroup(group);
  byId("title").textContent = group ? visible(group.prompt) : "No group matches";
  for (const id of ["facts", "legend", "episodes"]) byId(id).replaceChildren();
  if (!group) return;

  const hiddenEpisodes = group.rewards.length - group.episodes.length;
  const facts = joinFacts([
    describeOutcome(group),
    group.label !== null && `label ${group.label}`,
    group.rewards.length && `mean reward ${formatNumber(mean(group.rewards))}`,
    group.source,
    hiddenEpisodes && `${hiddenEpisodes} more episodes are too long to show`,
    group.id,
  ]);
  const colouring = chosenColouring(group);
  byId("facts").textContent = visible(facts);
  byId("legend").append(...colouring.legend);
  byId("episodes").append(...group.episodes.map((episode) => episodeView(group, episode, colouring)));
  byId("episodes").append(...group.failed.map(failureView));
}

// The list of groups

/** Returns all of a group's text in lower case. It is built at the first search, and kept. */
function searchText(group) {
  if (group.searchText === undefined) {
    const segments = group.episodes.flatMap((episode) => episode.segments);
    const texts = segments.map((segment) => segment.pieces.join(""));
    group.searchText = [group.id, group.source, group.prompt, group.label, ...texts].join("\n").toLowerCase();
  }
  return group.searchText;
}

function matchingGroups(run) {
  const step = byId("step").value;
  const words = byId("search").value.toLowerCase();
  let groups = run.groups.filter(KINDS[byId("kind").value]);
  if (step) groups = groups.filter((group) => group.step === Number(step));
  if (words) groups = groups.filter((group) => searchText(group).includes(words));
  return groups;
}

/** Makes a group's entry in the list. `low` and `high` are the run's range of rewards, by which the dots are shaded. */
function groupButton(group, low, high) {
  const shade = (reward) => tint(GREEN, (reward - low) / (high - low || 1));
  const dots = group.rewards.slice(0, MAX_REWARD_DOTS).map((reward) => swatch(shade(reward)));
  const button = html(
    "button",
    { title: `rewards ${group.rewards.map(formatNumber).join(", ")}` },
    html("span", { class: "note" }, group.purpose === "eval" ? "eval" : `${group.step ?? "–"}`),
    html("span", { class: "prompt" }, group.prompt),
    html("span", { class: "dots" }, dots),
  );
  button.onclick = () => {
    document.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.setAttribute("aria-current", "true");
    showGroup(group);
  };
  return button;
}

/** Lists the groups that pass the filters, and shows the first whose rewards differ, or else the first of all. */
function listGroups(run) {
  const groups = matchingGroups(run);
  const [low, high] = extent([0, ...run.groups.flatMap((group) => group.rewards)]);
  const buttons = groups.map((group) => groupButton(group, low, high));
  const list = byId("groups");
  list.replaceChildren(...buttons.map((button) => html("li", {}, button)));
  const sampleNote = run.total > run.groups.length ? `, an even sample of the run's ${run.total}` : "";
  byId("count").textContent = `${groups.length} of ${run.groups.length} groups${sampleNote}`;

  if (!groups.length) {
    showGroup(null);
    list.scrollTop = 0;
    return;
  }
  const chosen = buttons[Math.max(0, groups.findIndex(KINDS.mixed))];
  chosen.click();
  list.scrollTop = chosen.offsetTop - list.offsetTop - SCROLL_MARGIN;
}

// The page

async function loadRun() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (character) => character.charCodeAt(0));
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(json).json();
}

function showHeader(run) {
  const steps = run.curves.reward?.at(-1)[0] ?? 0;
  const facts = [`${steps} steps`, `${run.total} groups`];
  if (run.curves.eval_reward) {
    const rewards = run.curves.eval_reward.map(([, reward]) => reward);
    facts.push(`held-out reward ${formatNumber(rewards[0])} → ${formatNumber(rewards.at(-1))}`);
  }
  document.title = `${run.name} · Instar`;
  byId("name").textContent = visible(run.name);
  byId("summary").textContent = joinFacts(facts);
}

function showCharts(run) {
  const nothingWasFiltered = String(run.curves.reward) === String(run.curves.unfiltered_reward);
  if (nothingWasFiltered) delete run.curves.unfiltered_reward;
  const curves = Object.entries(run.curves).map(([name, points]) => ({ name, points }));
  for (const [title, pattern] of CHARTS) {
    const matching = curves.filter((curve) => pattern.test(curve.name));
    if (matching.length) byId("curves").append(chart(title, matching));
  }
}

async function main() {
  const run = await loadRun();
  showHeader(run);
  showCharts(run);
  byId("browser").hidden = !run.groups.length;
  for (const id of ["search", "kind", "step"]) byId(id).oninput = () => listGroups(run);
  listGroups(run);
}

main().catch((error) => {
  byId("name").textContent = `This browser cannot open the report: ${error}`;
});
