// The run's text reaches the page only as text nodes and attributes, never as markup.
"use strict";

const PALETTE = ["#2563eb", "#ea7317", "#14a37f", "#a855f7", "#e11d74", "#8a8f98"];
const CHARTS = [
  ["Reward", /^(unfiltered_)?reward/],
  ["Evaluation", /^eval_/],
  ["Sampled tokens in an episode", /^length$/],
  ["Where the time goes, in seconds", /_seconds$/],
  ["Lag, in versions", /lag$/],
  ["Log-prob gap", /_gap$/],
  ["Gated share", /^gated/],
  ["Gradient norm", /^grad_norm$/],
  ["Supervised loss", /^sft_loss$/],
];
const KINDS = {
  all: () => true,
  trained: (group) => group.purpose === "train" && group.step !== null && !group.dropped,
  dropped: (group) => group.dropped,
  eval: (group) => group.purpose === "eval",
  mixed: (group) => new Set(group.rewards).size > 1,
  failed: (group) => group.failed.length,
};
const BRIEF_TOKENS = 24; // of each context, until its episode is opened

const $ = (id) => document.getElementById(id);
const number = (value) => (value && Math.abs(value) < 0.01 ? value.toExponential(1) : String(Number(Number(value).toPrecision(3))));
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const span = (values) => values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
const tint = (colour, share) => `color-mix(in srgb, ${colour} ${Math.round(100 * share)}%, transparent)`;
// Control characters and direction marks would hide or reorder what the model wrote.
const visible = (text) =>
  text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(typeof child === "string" ? visible(child) : child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const key = (colour, text) => html("span", { class: "key" }, html("i", { style: `background: ${colour}` }), text);

function chart(title, curves) {
  const [left, right, top, bottom] = [44, 312, 8, 100];
  const points = curves.flatMap(([, curve]) => curve);
  const [first, last] = span(points.map(([step]) => step));
  const [low, high] = span([0, ...points.map(([, value]) => value)]);
  const x = (step) => left + ((right - left) * (step - first)) / (last - first || 1);
  const y = (value) => bottom - ((bottom - top) * (value - low)) / (high - low || 1);
  const colour = (index) => PALETTE[index % PALETTE.length];
  const picture = svg(
    "svg",
    { viewBox: "0 0 320 116", role: "img", "aria-label": title },
    [...new Set([low, (low + high) / 2, high])].flatMap((value) => [
      svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 5, y: y(value) + 3, "text-anchor": "end" }, number(value)),
    ]),
    svg("text", { x: left, y: 113 }, `step ${first}`),
    svg("text", { x: right, y: 113, "text-anchor": "end" }, `${last}`),
    curves.flatMap(([, curve], index) => [
      svg("polyline", { stroke: colour(index), points: curve.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
      ...(curve.length > 12 ? [] : curve).map(([s, v]) => svg("circle", { cx: x(s), cy: y(v), r: 2.5, fill: colour(index) })),
    ]),
  );
  const legend = html("p", { class: "note" });
  const caption = html("figcaption", {}, title);
  const readAt = (step) => {
    const nearest = (curve) => curve.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
    const label = (name) => name.replace(/^eval_|_seconds$|_gap$/, "").replace("_", " ");
    legend.replaceChildren(...curves.flatMap(([name, curve], i) => [key(colour(i), `${label(name)} ${number(nearest(curve)[1])}`), " "]));
    caption.replaceChildren(title, html("span", { class: "note" }, step === last ? "" : ` at step ${nearest(curves[0][1])[0]}`));
  };
  picture.onmousemove = (event) => readAt(first + (((event.offsetX * 320) / picture.clientWidth - left) * (last - first)) / (right - left));
  picture.onmouseleave = () => readAt(last);
  readAt(last);
  return html("figure", {}, caption, picture, legend);
}

function colouring(group) {
  const all = group.episodes.flatMap((episode) => episode.segments.flatMap((segment) => [...new Set(segment.versions)]));
  const versions = [...new Set(all)].filter((version) => version >= 0).sort((a, b) => a - b);
  const byVersion = (version) => tint(PALETTE[versions.indexOf(version) % PALETTE.length], 0.35);
  const byLogprob = (logprob) => tint("#f97316", 0.7 * (1 - Math.exp(logprob / 2)));
  const byMask = (mask) => (mask ? tint("#14a37f", 0.35) : "transparent");
  return {
    logprob: [(segment, i) => byLogprob(segment.logprobs[i]), [0, -1, -3, -8].map((value) => key(byLogprob(value), `${value}`))],
    mask: [(segment, i) => byMask(segment.mask[i]), [key(byMask(1), "trains"), key(byMask(0), "masked")]],
    version: [(segment, i) => byVersion(segment.versions[i]), versions.map((version) => key(byVersion(version), `v${version}`))],
  }[$("colour").value];
}

function context(group, segment, start, end, whole) {
  const text = (from, to, isLast) => {
    const cut = whole ? from : Math.max(from, isLast ? to - BRIEF_TOKENS : to);
    return (cut > from ? "… " : "") + segment.pieces.slice(cut, to).join("");
  };
  const parts = [];
  for (const [from, to, index] of segment.images.filter(([from]) => start <= from && from < end)) {
    parts.push(text(start, from, false), html("img", { src: group.images[index], alt: `an image of ${to - from} tokens` }));
    start = to;
  }
  return html("div", { class: "tokens context" }, parts, text(start, end, true));
}

function segmentView(group, segment, colour, whole) {
  const views = [];
  let done = 0;
  for (const turn of [...segment.turns].sort((a, b) => a.start - b.start)) {
    if (turn.start > done) views.push(context(group, segment, done, turn.start, whole));
    const tokens = segment.pieces.slice(turn.start, turn.end).map((piece, offset) => {
      const i = turn.start + offset;
      const title = `log-prob ${segment.logprobs[i]}, version ${segment.versions[i]}, mask ${segment.mask[i]}`;
      return html("span", { style: `background: ${colour(segment, i)}`, title }, piece);
    });
    const facts = [`turn ${turn.number}`, `${tokens.length} tokens`, turn.finish.replace("_", " "), `reward ${number(turn.reward)}`];
    views.push(html("p", { class: "note turn" }, facts.slice(0, whole ? 4 : 3).join(" · ")), html("div", { class: "tokens reply" }, tokens));
    views.push(...turn.calls.map((call) => html("div", { class: "tokens call" }, call)));
    done = turn.end;
  }
  if (done < segment.pieces.length) views.push(context(group, segment, done, segment.pieces.length, whole));
  return views;
}

function episodeView(group, episode, colour) {
  const { segments } = episode;
  const button = html("button", { "aria-expanded": !!episode.open }, html("b", {}, `reward ${number(episode.reward)}`), html("span", { class: "note" }, episode.stop));
  const view = html(
    "article",
    { class: episode.open ? "open" : "" },
    button,
    episode.open && episode.info && html("div", { class: "tokens context" }, `info ${episode.info}`),
    segments.flatMap((segment, index) => [
      segments.length > 1 && html("p", { class: "segment" }, `segment ${index + 1} of ${segments.length}`),
      ...segmentView(group, segment, colour, episode.open),
    ]),
  );
  button.onclick = () => {
    episode.open = !episode.open;
    const next = episodeView(group, episode, colour);
    view.replaceWith(next);
    next.firstChild.focus();
  };
  return view;
}

function showGroup(group) {
  $("colour").onchange = () => showGroup(group);
  $("title").textContent = group ? visible(group.prompt) : "No group matches";
  for (const id of ["facts", "legend", "episodes"]) $(id).replaceChildren();
  if (!group) return;
  const [colour, legend] = colouring(group);
  const hidden = group.rewards.length - group.episodes.length;
  const facts = [
    group.purpose === "eval" ? `evaluated at step ${group.step}`
      : group.dropped ? `dropped in step ${group.step}: ${group.dropped}`
      : group.step ? `trained in step ${group.step}` : "not trained",
    group.label !== null && `label ${group.label}`,
    group.rewards.length && `mean reward ${number(mean(group.rewards))}`,
    group.source,
    hidden && `${hidden} more episodes are too long to show`,
    group.id,
  ];
  $("facts").textContent = visible(facts.filter(Boolean).join(" · "));
  $("legend").append(...legend);
  $("episodes").append(
    ...group.episodes.map((episode) => episodeView(group, episode, colour)),
    ...group.failed.map(({ reason, error }) => html("article", { class: "failed" }, html("b", {}, `failed: ${reason}`), html("div", { class: "tokens" }, error))),
  );
}

function listGroups(run) {
  const [words, step] = [$("search").value.toLowerCase(), $("step").value];
  const text = (group) =>
    (group.text ??= [group.id, group.source, group.prompt, group.label, ...group.episodes.flatMap((e) => e.segments.map((s) => s.pieces.join("")))].join("\n").toLowerCase());
  const groups = run.groups.filter((g) => KINDS[$("kind").value](g) && (!step || g.step === Number(step)) && (!words || text(g).includes(words)));
  const [low, high] = span([0, ...run.groups.flatMap((group) => group.rewards)]);
  const buttons = groups.map((group) => {
    const dots = group.rewards.slice(0, 16).map((r) => html("i", { style: `background: ${tint("#14a37f", (r - low) / (high - low || 1))}` }));
    const button = html(
      "button",
      { title: `rewards ${group.rewards.map(number).join(", ")}` },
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
  });
  $("groups").replaceChildren(...buttons.map((button) => html("li", {}, button)));
  $("count").textContent = `${groups.length} of ${run.groups.length} groups` + (run.total > run.groups.length ? `, an even sample of the run's ${run.total}` : "");
  if (buttons.length) buttons[Math.max(0, groups.findIndex(KINDS.mixed))].click();
  else showGroup(null);
  const chosen = document.querySelector("[aria-current]");
  $("groups").scrollTop = chosen ? chosen.offsetTop - $("groups").offsetTop - 60 : 0;
}

async function main() {
  const bytes = Uint8Array.from(atob($("data").textContent), (character) => character.charCodeAt(0));
  const run = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  const { reward, unfiltered_reward: unfiltered, eval_reward: held } = run.curves;
  if (`${reward}` === `${unfiltered}`) delete run.curves.unfiltered_reward;
  document.title = `${run.name} · Instar`;
  $("name").textContent = visible(run.name);
  $("summary").textContent = [
    `${reward?.at(-1)[0] ?? 0} steps`,
    `${run.total} groups`,
    held && `held-out reward ${number(held[0][1])} → ${number(held.at(-1)[1])}`,
  ].filter(Boolean).join(" · ");
  for (const [title, pattern] of CHARTS) {
    const curves = Object.entries(run.curves).filter(([name]) => pattern.test(name));
    if (curves.length) $("curves").append(chart(title, curves));
  }
  $("browser").hidden = !run.groups.length;
  for (const id of ["search", "kind", "step"]) $(id).oninput = () => listGroups(run);
  listGroups(run);
}

main().catch((error) => ($("name").textContent = `This browser cannot open the report: ${error}`));
