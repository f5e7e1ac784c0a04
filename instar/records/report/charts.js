// The charts. A curve has a label, a colour, and points of the form [step, value]. It may have `errors` like those.

// Each chart's title, and the names of the metrics that it shows. A pattern's group named `own` splits the chart.
const MAIN_CHARTS = [
  ["Reward", /^(unfiltered_)?reward($|\/)|^score$/],
  ["Held-out reward", /^eval_(reward($|\/)|pass|score$)/],
  ["Reward of each player", /^(eval_)?player_reward\//],
  ["Reward functions, unweighted", /^(eval_)?reward_parts\//],
  ["Tokens in a reply", /^(eval_)?reply_tokens$/],
  ["Sampled tokens in an episode", /^episode_tokens$/],
  ["Share of replies cut", /^(eval_)?cut_replies$/],
  ["Entropy, in nats", /^(eval_)?entropy$/],
  ["Groups with equal rewards", /^(eval_)?uniform_groups$/],
  ["A step's time, in seconds", /^(wait|push|train|idle)_seconds$/],
  ["An episode's time, in seconds", /^episode_\w+_seconds$/],
];
const MORE_CHARTS = [
  ["Spread of rewards", /^(eval_)?reward_std$/],
  ["Turns", /^(eval_)?turns$/],
  ["Tools, in each episode", /^(eval_)?tool_(calls|errors)$/],
  ["Failed episodes", /^(eval_)?(failed_episodes$|failures\/)/],
  ["info", /^(eval_)?info\/(?<own>.*)/s],
  ["A held-out episode's time, in seconds", /^eval_episode_\w+_seconds$/],
  ["Lag, in versions", /^((max_)?lag|ahead)$/],
  ["Engines' occupancy", /^engine_occupancy$/],
  ["Log-prob gap", /^(logprob|consistency)_gap$/],
  ["Share left out of the update", /^(gated|clipped)_fraction$/],
  ["Gradient norm", /^grad_norm$/],
  ["KL", /^(kl|(eval_)?reverse_kl)$/],
  ["KL coefficient", /^kl_coef$/],
  ["Load-balancing loss", /^load_balance$/],
  ["Value loss", /^value_loss$/],
  ["Learning rate", /^lr$/],
  ["Supervised loss", /^sft_loss$/],
];
// A metric is left out if it only repeats this other one, or if it matches the pattern and is always 0.
const REPEATS = { unfiltered_reward: "reward", score: "reward", eval_score: "eval_reward" };
const DULL_IF_ZERO = /tool_(calls|errors)$|failed_episodes$/;

const CHART = { width: 320, height: 116, labelY: 113 };
const PLOT = { left: 44, right: 312, top: 8, bottom: 100 }; // the area inside a chart's axes
const MAX_MARKED_POINTS = 12; // a longer curve is a plain line

function chart(title, curves) {
  const points = curves.flatMap((curve) => curve.points);
  const [firstStep, lastStep] = extent(points.map(([step]) => step));
  const picture = plot(title, curves, firstStep, lastStep);
  const legend = html("p", { class: "note" });
  const caption = html("figcaption", {}, title);

  function showValuesAt(step) {
    legend.replaceChildren();
    for (const curve of curves) {
      const [ownStep, value] = nearestPoint(curve.points, step);
      const error = curve.errors ? ` ± ${nearestPoint(curve.errors, ownStep)[1].toPrecision(2)}` : "";
      legend.append(legendKey(curve.colour, `${curve.label} ${formatNumber(value)}${error}`), " ");
    }
    const [nearestStep] = nearestPoint(points, step);
    const note = step === lastStep ? "" : ` at step ${nearestStep}`;
    caption.replaceChildren(visible(title), html("span", { class: "note" }, note));
  }

  picture.onpointermove = (event) => {
    const x = (event.offsetX * CHART.width) / picture.clientWidth;
    showValuesAt(firstStep + ((x - PLOT.left) * (lastStep - firstStep)) / (PLOT.right - PLOT.left));
  };
  picture.onpointerleave = () => showValuesAt(lastStep);
  showValuesAt(lastStep);
  return html("figure", {}, caption, picture, legend);
}

function plot(title, curves, firstStep, lastStep) {
  const values = curves.flatMap((curve) => [...curve.points, ...errorBand(curve)]).map(([, value]) => value);
  const [low, high] = extent([0, ...values]);
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * (step - firstStep)) / (lastStep - firstStep || 1);
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - low)) / (high - low || 1);
  const corners = (points) => points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ");

  const picture = svg("svg", { viewBox: `0 0 ${CHART.width} ${CHART.height}`, role: "img", "aria-label": title });
  for (const value of new Set([low, (low + high) / 2, high])) {
    picture.append(svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }));
    picture.append(svg("text", { x: PLOT.left - 5, y: y(value) + 3, "text-anchor": "end" }, formatNumber(value)));
  }
  picture.append(svg("text", { x: PLOT.left, y: CHART.labelY }, `step ${firstStep}`));
  picture.append(svg("text", { x: PLOT.right, y: CHART.labelY, "text-anchor": "end" }, `${lastStep}`));
  for (const curve of curves) {
    if (curve.errors) picture.append(svg("polygon", { fill: curve.colour, points: corners(errorBand(curve)) }));
    picture.append(svg("polyline", { stroke: curve.colour, points: corners(curve.points) }));
    if (curve.points.length > MAX_MARKED_POINTS) continue;
    for (const [step, value] of curve.points) {
      picture.append(svg("circle", { cx: x(step), cy: y(value), r: 2.5, fill: curve.colour }));
    }
  }
  return picture;
}

/** Returns the outline of one standard error around a curve. */
function errorBand(curve) {
  if (!curve.errors) return [];
  const edge = (sign) => curve.points.map(([step, value]) => [step, value + sign * nearestPoint(curve.errors, step)[1]]);
  return [...edge(1), ...edge(-1).reverse()];
}

function nearestPoint(points, step) {
  let nearest = points[0];
  for (const point of points) {
    if (Math.abs(point[0] - step) < Math.abs(nearest[0] - step)) nearest = point;
  }
  return nearest;
}

/** Returns a metric's short name, for a legend. */
function labelOf(name) {
  const [kind, ...own] = name.split("/");
  const words = own.length ? own.join("/") : kind.replace(/^eval_|episode_|_seconds$|_gap$|_fraction$/g, "");
  return (kind.startsWith("eval_") ? "eval " : "") + (own.length ? words : words.replaceAll("_", " "));
}

function saysSomething(name, metricsOfRuns) {
  return metricsOfRuns.some((metrics) => {
    if (!metrics[name] || String(metrics[name]) === String(metrics[REPEATS[name]])) return false;
    return !DULL_IF_ZERO.test(name) || metrics[name].some(([, value]) => value);
  });
}

/** Returns the title of a chart that has just one of the metrics which a single run shows under `title`. */
function comparisonTitle(title, name) {
  const isHeldOut = name.startsWith("eval_") && !/held-out/i.test(title);
  const own = name.replace(/^eval_/, "");
  const needsLabel = /\/|_seconds$|_gap$|_fraction$|^(tool|max|ahead|pass|score|unfiltered|reverse)/.test(own);
  return title + (needsLabel ? `: ${labelOf(own)}` : "") + (isHeldOut ? ", held out" : "");
}

/** One run has a curve for each metric in a chart. Several have a chart for each metric, and a curve for each run. */
function chartsOf(layout, runs, source) {
  const metricsOfRuns = runs.map((run) => run.curves.get(source) ?? {});
  const names = [...new Set(metricsOfRuns.flatMap(Object.keys))].filter((name) => saysSomething(name, metricsOfRuns));
  names.sort((a, b) => a.startsWith("eval_") - b.startsWith("eval_")); // so that training has the first colour
  const curve = (metrics, name, label, colour) => {
    const errors = name === "eval_reward" ? metrics.eval_reward_stderr : undefined;
    return { label, colour, points: metrics[name], errors };
  };

  const charts = [];
  for (const [title, pattern] of layout) {
    const matching = names.filter((name) => pattern.test(name));
    if (runs.length > 1) {
      for (const name of matching) {
        const curves = runs.map((run, index) => curve(metricsOfRuns[index], name, run.name, run.colour));
        charts.push(chart(comparisonTitle(title, name), curves.filter((each) => each.points)));
      }
      continue;
    }
    const ownPart = (name) => pattern.exec(name).groups?.own;
    for (const own of new Set(matching.map(ownPart))) {
      const together = matching.filter((name) => ownPart(name) === own);
      const curves = together.map((name, index) => curve(metricsOfRuns[0], name, labelOf(name), paletteColour(index)));
      charts.push(chart(own === undefined ? title : `${title}: ${own}`, curves));
    }
  }
  return charts;
}

function startCharts(runs) {
  const sources = new Set(runs.flatMap((run) => [...run.curves.keys()]));
  byId("source").append(...[...sources].map((source) => html("option", { value: source }, source || "All sources")));
  byId("source").hidden = sources.size === 1;

  function draw() {
    byId("curves").replaceChildren(...chartsOf(MAIN_CHARTS, runs, byId("source").value));
    byId("more-curves").replaceChildren(...chartsOf(MORE_CHARTS, runs, byId("source").value));
    byId("more").hidden = !byId("more-curves").children.length;
  }
  byId("source").onchange = draw;
  draw();
}
