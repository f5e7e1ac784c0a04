// The list of a run's groups, with its filters.

// The filter for each choice in the "Which groups" menu.
const KINDS = {
  all: () => true,
  trained: (group) => group.purpose === "train" && group.step !== null && !group.dropped,
  dropped: (group) => group.dropped,
  eval: (group) => group.purpose === "eval",
  mixed: (group) => group.mixed,
  failed: (group) => group.failed.length,
};
const MAX_REWARD_DOTS = 16;
const SCROLL_MARGIN = 60; // pixels above the chosen group in the list

/** Returns all of a group's text in lower case. It is built at the first search, and kept. */
function searchText(group) {
  if (group.searchText === undefined) {
    const segments = group.episodes.flatMap((episode) => episode.segments);
    const texts = segments.map((segment) => segment.pieces.join(""));
    const ids = [...group.episodes, ...group.failed].map((outcome) => outcome.id);
    const errors = group.failed.map((failure) => failure.error);
    group.searchText = [...ids, group.source, group.prompt, group.label, ...texts, ...errors].join("\n").toLowerCase();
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
function groupButton(run, group, low, high) {
  const shade = (reward) => tint(GREEN, (reward - low) / (high - low || 1));
  const dots = group.rewards.slice(0, MAX_REWARD_DOTS).map((reward) => swatch(shade(reward)));
  dots.push(...group.failed.slice(0, MAX_REWARD_DOTS - dots.length).map(() => swatch("var(--bad)")));
  const button = html(
    "button",
    { title: `rewards ${group.rewards.map(formatNumber).join(", ")}` },
    html("span", { class: "note" }, `${group.purpose === "eval" ? "eval " : ""}${group.step ?? "–"}`),
    html("span", { class: "prompt" }, group.prompt),
    html("span", { class: "dots" }, dots),
  );
  button.onclick = () => {
    document.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.setAttribute("aria-current", "true");
    showGroup(run, group);
  };
  return button;
}

/** Lists the groups that pass the filters, and shows the first whose rewards differ, or else the first of all. */
function listGroups(run) {
  const groups = matchingGroups(run);
  const [low, high] = extent([0, ...run.groups.flatMap((group) => group.rewards)]);
  const buttons = groups.map((group) => groupButton(run, group, low, high));
  const list = byId("groups");
  list.replaceChildren(...buttons.map((button) => html("li", {}, button)));
  const sampleNote = run.total > run.groups.length ? `, an even sample of the run's ${run.total}` : "";
  byId("count").textContent = `${groups.length} of ${run.groups.length} groups${sampleNote}`;

  if (!groups.length) {
    showGroup(run, null);
    list.scrollTop = 0;
    return;
  }
  const chosen = buttons[Math.max(0, groups.findIndex(KINDS.mixed))];
  chosen.click();
  list.scrollTop = chosen.offsetTop - list.offsetTop - SCROLL_MARGIN;
}

function startBrowser(runs) {
  byId("run").append(...runs.map((run, index) => html("option", { value: index }, run.name)));
  byId("run").hidden = runs.length === 1;
  byId("run").value = Math.max(0, runs.findIndex((run) => run.groups.length));
  byId("browser").hidden = !runs.some((run) => run.groups.length);
  const list = () => listGroups(runs[byId("run").value]);
  for (const id of ["run", "search", "kind", "step"]) byId(id).oninput = list;
  list();
}
