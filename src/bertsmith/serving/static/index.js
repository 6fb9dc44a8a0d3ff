// The page at /: it answers a text as it is typed.

import { byId, element, send } from "./shared.js";

const FIRST_BARS = 8;
const COLOURS = 7; // in style.css
let info, asking, showsAll;

async function connect() {
  const response = await send("info");
  byId("unlock").hidden = response.status !== 401;
  if (response.status === 401) {
    byId("error").textContent = byId("key").value && "That is not the server's key.";
    return byId("key").focus();
  }
  info = await read(response);
  document.title = byId("model").textContent = info.model_id;
  const count = labels().length;
  const embedding = info.model_type.embedding;
  const size = embedding && `${embedding.dimensions} dimensions`;
  byId("about").textContent = [info.task, count > 1 && `${count} labels`, size].filter(Boolean).join(" · ");
  byId("pair").hidden = !embedding && !info.texts_per_input.includes(2);
  byId("second").placeholder = info.texts_per_input.includes(1) ? "Only for a pair" : "";
  if (embedding) byId("second").placeholder = "A text to compare it with";
  byId("texts").hidden = false;
  byId("first").focus();
}

const labels = () => Object.values((info.model_type.classifier ?? info.model_type.reranker)?.id2label ?? {});

async function read(response) {
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  byId("error").textContent = "";
  return body;
}

function currentTexts() {
  const texts = [byId("first").value, byId("second").value];
  return texts.slice(0, texts[1].trim() ? 2 : info.texts_per_input[0]);
}

// One request runs at a time, and is followed by another if the text has changed, so answers cannot overtake.
async function ask() {
  if (asking) return;
  asking = true;
  const texts = currentTexts();
  try {
    byId("error").textContent = "";
    const isComplete = texts.every((text) => text.trim());
    const route = info.model_type.embedding ? "embed" : "predict";
    const answer = isComplete && (await read(await send(route, JSON.stringify({ inputs: texts }))));
    byId("answer").replaceChildren(...(answer ? view(answer, texts[0]) : []));
  } catch (error) {
    fail(error);
  }
  asking = false;
  if (JSON.stringify(texts) !== JSON.stringify(currentTexts())) ask();
}

function fail(error) {
  byId("answer").replaceChildren();
  byId("error").textContent = error instanceof TypeError ? "The server does not answer." : error.message;
}

function view(answer, text) {
  if (info.model_type.embedding) return vectors(...answer);
  if (answer.entities) return entities(answer.entities, text);
  if (info.scores === "none") return [element("p", { className: "value" }, String(+answer[0].score.toPrecision(6)))];
  return bars(answer);
}

function vectors(first, second) {
  const note = (text) => element("p", { className: "note" }, text);
  if (!second) return [note(`[${first.slice(0, FIRST_BARS).map((x) => x.toFixed(3)).join(", ")}${first.length > FIRST_BARS ? ", …" : ""}]`)];
  const cosine = first.reduce((sum, x, index) => sum + x * second[index], 0); // the server normalizes them
  return [element("p", { className: "value" }, cosine.toFixed(3)), note("Cosine similarity")];
}

const percent = (score) => `${(100 * score).toFixed(1)}%`;

function bars(scores) {
  const rows = scores.slice(0, showsAll ? undefined : FIRST_BARS).map(({ label, score, abstain }, rank) => {
    const bar = element("b");
    bar.style.width = `${100 * score}%`;
    const isChosen = info.label_threshold ? score > info.label_threshold : rank === 0 && !abstain;
    return element(
      "li",
      { className: isChosen ? "chosen" : "" },
      element("bdi", {}, label),
      element("span", { className: "bar" }, bar),
      element("span", { className: "score" }, percent(score)),
    );
  });
  const list = element("ol", { className: "bars" }, rows);
  const note = "The model abstains: no label's score reaches its threshold.";
  const parts = scores[0].abstain ? [element("p", { className: "abstain" }, note), list] : [list];
  if (scores.length <= FIRST_BARS) return parts;
  const onclick = () => {
    showsAll = !showsAll;
    byId("answer").replaceChildren(...bars(scores));
  };
  return [...parts, element("button", { className: "link", onclick }, showsAll ? "Show fewer" : `Show all ${scores.length}`)];
}

function entities(found, text) {
  const characters = [...text]; // offsets count characters, and a string's indices count UTF-16 units
  const slice = (start, end) => characters.slice(start, end).join("");
  const types = [...new Set(labels().map((tag) => tag.replace(/^[A-Z][-_]/, "")))].filter((type) => type !== "O");
  const parts = found.flatMap(({ label, start, end, score }, index) => [
    slice(found[index - 1]?.end ?? 0, start),
    element(
      "mark",
      { className: `colour-${Math.max(0, types.indexOf(label)) % COLOURS}`, title: percent(score) },
      element("span", {}, slice(start, end)),
      element("small", {}, label),
    ),
  ]);
  const count = found.length === 1 ? "1 entity" : `${found.length || "No"} entities`;
  return [
    element("p", { className: "marked", dir: "auto" }, parts, slice(found.at(-1)?.end ?? 0)),
    element("p", { className: "note" }, count),
  ];
}

byId("texts").addEventListener("input", ask);
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  connect().catch(fail);
});
connect().catch(fail);
