// The page: its header, the findings, and how several runs' settings differ.

async function loadData() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (character) => character.charCodeAt(0));
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const data = await new Response(json).json();
  data.runs.forEach((run, index) => {
    run.curves = new Map(run.curves); // by source
    run.colour = paletteColour(index);
  });
  return data;
}

function summary(run) {
  const curves = run.curves.get("");
  const facts = [`${curves.reward?.at(-1)[0] ?? 0} steps`, `${run.total} groups`];
  if (curves.eval_reward) {
    const [first, last] = [0, -1].map((index) => formatNumber(curves.eval_reward.at(index)[1]));
    const error = curves.eval_reward_stderr ? ` ± ${curves.eval_reward_stderr.at(-1)[1].toPrecision(2)}` : "";
    facts.push(`held-out reward ${first} → ${last}${error}`);
  }
  return joinFacts(facts);
}

function showHeader(runs) {
  const name = runs.length === 1 ? runs[0].name : `${runs.length} runs`;
  document.title = `${name} · Instar`;
  byId("name").textContent = visible(name);
  const key = (run) => runs.length > 1 && [legendKey(run.colour, run.name), " "];
  byId("summary").append(...runs.map((run) => html("p", {}, key(run), summary(run))));
}

function showFindings(runs) {
  const section = byId("findings");
  for (const run of runs) {
    for (const finding of run.findings) {
      const title = finding.title[0].toUpperCase() + finding.title.slice(1);
      const place = joinFacts([runs.length > 1 && run.name, `step ${finding.step}`]);
      const heading = html("h2", {}, title, html("span", { class: "note" }, ` ${place}`));
      const text = finding.text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
      section.append(html("div", { class: "finding" }, heading, html("p", {}, text)));
    }
  }
  if (!section.children.length) section.append(html("p", { class: "note" }, "No findings."));
}

function showDifferences(runs, differences) {
  if (runs.length === 1) return;
  const section = byId("differences");
  section.hidden = false;
  if (!differences.length) {
    section.append(html("p", { class: "note" }, "No setting differs."));
    return;
  }
  const names = runs.map((run) => html("th", { scope: "col" }, legendKey(run.colour, run.name)));
  const rows = differences.map(([key, values]) => {
    const cells = values.map((value) => html("td", {}, value ?? "–"));
    return html("tr", {}, html("th", { scope: "row" }, key), cells);
  });
  const head = html("thead", {}, html("tr", {}, html("th", { scope: "col" }, "What differs"), names));
  section.append(html("table", {}, head, html("tbody", {}, rows)));
}

async function main() {
  const { runs, differences } = await loadData();
  showFindings(runs);
  showDifferences(runs, differences);
  startCharts(runs);
  startBrowser(runs);
  showHeader(runs);
}

main().catch((error) => {
  byId("name").textContent = `This browser cannot open the report: ${error}`;
});
