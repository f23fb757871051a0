"use strict";
// The node table, and the boxes of the graph. Users' text reaches the page through textContent only.

const PAGE_ROWS = 50;
const MOST_TILES = 120;
const find = (selector) => document.querySelector(selector);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function span(hundredths) {
  if (hundredths < 0) return "";
  const seconds = Math.floor(hundredths / 100);
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (seconds < 10) return `${(hundredths / 100).toFixed(2)}s`;
  if (hours >= 24) return `${Math.floor(hours / 24)}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${seconds % 60}s` : `${seconds}s`;
}

function memory(mib) {
  if (!mib) return "";
  return mib < 1024 ? `${mib} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

async function unpack() {
  const bytes = Uint8Array.from(atob(find("#rows").textContent), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const data = await new Response(stream).json();
  let start = 0;
  data.start = data.startSteps.map((step) => (start += step));
  return data;
}

function setUpTable(data) {
  const search = find("#nodes input");
  const state = find("#nodes select");
  const headings = [...document.querySelectorAll("#nodes th")];
  const columns = [
    [data.node, String],
    [data.state, (word) => element("span", `${data.marks[word]} ${word}`, `badge ${word}`)],
    [data.attempts, (count) => (count ? String(count) : "")],
    [data.start, (time) => (time < 0 ? "" : `+${span(time)}`)],
    [data.took, span],
    [data.cpu, span],
    [data.memory, memory],
    [data.host, String],
    [data.reason, String],
  ];
  const words = data.node.map((name, row) => `${name}\n${data.host[row]}\n${data.reason[row]}`.toLowerCase());
  const order = [...data.node.keys()];
  let matches = order;

  function showMore() {
    const body = find("#nodes tbody");
    for (const row of matches.slice(body.rows.length, body.rows.length + PAGE_ROWS)) {
      const line = body.insertRow();
      for (const [values, show] of columns) line.insertCell().append(show(values[row]));
    }
    find("#more").hidden = body.rows.length === matches.length;
  }

  function refresh() {
    const wanted = search.value.trim().toLowerCase();
    const found = order.filter((row) => (!state.value || data.state[row] === state.value) && words[row].includes(wanted));
    const isNamed = (row) => wanted && words[row].startsWith(`${wanted}\n`);
    matches = [...found.filter(isNamed), ...found.filter((row) => !isNamed(row))];
    find("#nodes output").value = `${matches.length.toLocaleString("en")} of ${order.length.toLocaleString("en")}`;
    find("#nodes tbody").replaceChildren();
    showMore();
  }

  function sortBy(heading, [values]) {
    const isText = typeof values[0] === "string";
    const before = heading.getAttribute("aria-sort");
    const sign = before === "ascending" || (!before && !isText) ? -1 : 1;
    const compare = isText ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
    order.sort((a, b) => sign * compare(values[a], values[b]));
    for (const each of headings) each.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    refresh();
  }

  for (const word of new Set(data.state)) state.append(new Option(word));
  headings.forEach((heading, column) => heading.addEventListener("click", () => sortBy(heading, columns[column])));
  search.addEventListener("input", refresh);
  state.addEventListener("change", refresh);
  find("#more").addEventListener("click", showMore);
  document.addEventListener("click", ({ target }) => {
    if (!target.matches("[data-node]")) return;
    search.value = target.dataset.node || target.textContent;
    state.value = "";
    refresh();
  });
  refresh();
}

function setUpGraph(data) {
  const panel = find("#opened");

  function tile(row) {
    const link = element("a", `${data.marks[data.state[row]]} ${data.node[row]}`, `badge ${data.state[row]}`);
    link.href = "#nodes";
    link.dataset.node = data.node[row];
    link.title = [data.state[row], data.reason[row]].filter(Boolean).join(": ");
    return link;
  }

  function toggle(box) {
    const before = find('.box[aria-expanded="true"]');
    before?.setAttribute("aria-expanded", "false");
    panel.hidden = before === box;
    if (panel.hidden) return;
    box.setAttribute("aria-expanded", "true");
    const number = Number(box.dataset.box);
    const rows = [...data.box.keys()].filter((row) => data.box[row] === number);
    const tiles = rows.slice(0, MOST_TILES).map(tile);
    const rest = `And ${(rows.length - tiles.length).toLocaleString("en")} more, which the table below can find.`;
    panel.querySelector("h3").textContent = data.labels[number];
    panel.querySelector(".tiles").replaceChildren(...tiles);
    panel.querySelector("p").textContent = rows.length > MOST_TILES ? rest : rows.length === 1 ? tiles[0].title : "";
    panel.scrollIntoView({ block: "nearest" });
  }

  for (const box of document.querySelectorAll(".box")) {
    box.setAttribute("role", "button");
    box.setAttribute("tabindex", "0");
    box.setAttribute("aria-expanded", "false");
    box.addEventListener("click", () => toggle(box));
    box.addEventListener("keydown", ({ key }) => key === "Enter" && toggle(box));
  }
  // A wide graph shrinks only as far as its words stay readable, and scrolls from there on.
  const picture = find(".picture svg");
  picture.style.minWidth = `${picture.getAttribute("width") * 0.7}px`;
}

unpack().then((data) => {
  setUpGraph(data);
  setUpTable(data);
});
