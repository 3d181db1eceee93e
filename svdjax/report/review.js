"use strict";
// Users' text reaches the document only through textContent.
const MAX_MATCHES = 8;
const review = JSON.parse(document.getElementById("review").textContent);
const elements = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const storageKey = `svdjax-review-${review.digest}`;

// The log of {index, answer} entries is the only state. A null answer is a skip.
let log = [];
let matches = [];
let selectedMatch = 0;

function useStorage(action) {
  try {
    action(localStorage);
  } catch {
    elements["storage-warning"].hidden = false;
  }
}

function loadLog() {
  useStorage((storage) => (log = JSON.parse(storage.getItem(storageKey)) ?? []));
  render();
}

function saveLog(entries) {
  log = entries;
  useStorage((storage) => storage.setItem(storageKey, JSON.stringify(log)));
  render();
}

function getAnswers() {
  return log.filter((entry) => entry.answer !== null);
}

function getCurrentIndex() {
  const visited = new Set(log.map((entry) => entry.index));
  return review.rows.findIndex((_, index) => !visited.has(index));
}

function recordAnswer(answer) {
  const index = getCurrentIndex();
  if (index >= 0 && answer !== "") saveLog([...log, { index, answer }]);
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function render() {
  const row = review.rows[getCurrentIndex()];
  const answerCount = getAnswers().length;
  elements.status.textContent = `${answerCount} of ${review.rows.length} answered`;
  Object.assign(elements.progress, { max: review.rows.length, value: log.length });
  elements.question.hidden = elements.skip.hidden = elements.reject.hidden = !row;
  elements.reject.hidden ||= review.task === "regression";
  elements.finished.hidden = Boolean(row);
  elements.resume.hidden = answerCount === log.length;
  elements.undo.disabled = !log.length;
  elements.download.disabled = !answerCount;
  elements.search.value = "";
  renderMatches();
  if (!row) return;
  const image = row.image ? [createElement("img", { src: row.image, alt: "The image to review" })] : [];
  const cells = row.cells.map(([name, text]) =>
    createElement("div", {}, createElement("small", { textContent: name }), createElement("bdi", { textContent: text })),
  );
  elements.content.replaceChildren(...image, ...cells);
  elements.content.scrollTop = 0;
  elements.label.textContent = row.record.label || "with nothing";
  [elements.confirm, elements.alternative].forEach((button, index) => {
    button.firstChild.textContent = row.choices[index];
    button.hidden = !row.choices[index];
  });
}

function foldText(text) {
  return text.normalize("NFKD").toLowerCase().replace(/\p{M}/gu, "").replace(/[\s_-]+/g, " ").trim();
}

function findMatches(text) {
  const query = foldText(text);
  const added = getAnswers().map((entry) => entry.answer).filter((answer) => answer.startsWith(review.newPrefix));
  const options = [...new Set([...review.classes, ...added])].map((answer) => {
    const name = review.classes.includes(answer) ? answer : answer.slice(review.newPrefix.length);
    return { answer, name, key: foldText(name) };
  });
  const rank = ({ key }) => (key === query ? 0 : key.startsWith(query) ? 1 : 2);
  const found = options
    .filter(({ key }) => query.split(" ").every((word) => key.includes(word)))
    .sort((first, second) => rank(first) - rank(second))
    .slice(0, MAX_MATCHES);
  if (query && !found.some(({ key }) => key === query)) {
    found.push({ answer: review.newPrefix + text.trim(), name: `Add the class “${text.trim()}”`, isNew: true });
  }
  return found;
}

function findTags(text) {
  const parts = text.split("|");
  const last = findMatches(parts.pop()).filter(({ isNew }) => !isNew);
  const first = parts.map((part) => findMatches(part)[0]);
  if (first.some(({ isNew }) => isNew)) return [];
  return last.map((tag) => [...first, tag].map(({ name }) => name).join("|")).map((name) => ({ answer: name, name }));
}

function findNumbers(text) {
  const parts = text.split("|").map((part) => part.trim());
  const isValid = parts.length === review.classes.length && parts.every((part) => part && Number.isFinite(+part));
  const name = parts.map(Number).join("|");
  return isValid ? [{ answer: name, name }] : [];
}

function renderMatches(selected) {
  const find = { classification: findMatches, multilabel: findTags, regression: findNumbers }[review.task];
  matches = elements.search.value ? find(elements.search.value) : [];
  // A misspelling and Enter must not add a class, so that option is never preselected.
  selectedMatch = selected ?? (matches[0]?.isNew ? -1 : 0);
  elements.matches.replaceChildren(
    ...matches.map(({ answer, name }, index) =>
      createElement("li", {
        textContent: name,
        role: "option",
        ariaSelected: String(index === selectedMatch),
        onclick: () => recordAnswer(answer),
      }),
    ),
  );
  elements.matches.children[selectedMatch]?.scrollIntoView({ block: "nearest" });
}

function downloadAnswers() {
  const lines = getAnswers().map(({ index, answer }) =>
    JSON.stringify({ ...review.rows[index].record, true_label: answer }) + "\n",
  );
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  createElement("a", { href, download: `answers-${review.digest.slice(0, 6)}.jsonl` }).click();
}

const actions = {
  confirm: () => recordAnswer(review.rows[getCurrentIndex()].choices[0]),
  alternative: () => recordAnswer(review.rows[getCurrentIndex()].choices[1]),
  skip: () => recordAnswer(null),
  reject: () => recordAnswer(review.noClass),
  undo: () => saveLog(log.slice(0, -1)),
  resume: () => saveLog(getAnswers()),
  download: downloadAnswers,
};

function getKeyAction(key) {
  const press = (id) => () => elements[id].checkVisibility() && elements[id].click();
  if (!elements.search.value) {
    const enter = getCurrentIndex() < 0 ? "download" : "confirm";
    const id = { Enter: enter, " ": "alternative", ArrowLeft: "undo", ArrowRight: "skip", Delete: "reject" }[key];
    return id && press(id);
  }
  return {
    Enter: () => matches[selectedMatch] && recordAnswer(matches[selectedMatch].answer),
    Escape: render,
    ArrowDown: () => renderMatches(Math.min(selectedMatch + 1, matches.length - 1)),
    ArrowUp: () => renderMatches(Math.max(selectedMatch - 1, 0)),
  }[key];
}

for (const [id, action] of Object.entries(actions)) {
  elements[id].addEventListener("click", () => {
    elements[id].blur();
    action();
  });
}
elements.search.addEventListener("input", () => renderMatches());
document.addEventListener("keydown", (event) => {
  const activatesButton = event.target instanceof HTMLButtonElement && ["Enter", " "].includes(event.key);
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || activatesButton) return;
  const action = getKeyAction(event.key);
  if (action) {
    event.preventDefault();
    // A key that is held down would answer rows unseen.
    if (!event.repeat || elements.search.value) action();
  } else if (event.key.length === 1) {
    elements.search.focus();
  }
});
addEventListener("storage", loadLog); // Another tab has answered.
loadLog();
