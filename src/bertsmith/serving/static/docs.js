// The page at /docs: it shows openapi.json, and sends requests to try it.

import { byId, element, send } from "./shared.js";

const api = await (await send("openapi.json")).json();
const nameOf = (schema) => schema.$ref.split("/").at(-1);
const resolve = (schema) => (schema.$ref ? api.components.schemas[nameOf(schema)] : schema);
const schemaOf = (message) => Object.values(message.content)[0].schema;

// Writes a type briefly, as in [LabelScore] or string | null.
function typeOf(schema) {
  if (schema.$ref) return nameOf(schema);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" | ");
  if (schema.enum) return schema.enum.map((each) => JSON.stringify(each)).join(" | ");
  if (schema.additionalProperties) return `{name: ${typeOf(schema.additionalProperties)}}`;
  return schema.items ? `[${typeOf(schema.items)}]` : schema.type;
}

function table(rows) {
  const row = ([name, type, text]) =>
    element("tr", {}, element("th", {}, name), element("td", {}, element("code", {}, type)), element("td", {}, text ?? ""));
  return element("table", {}, rows.map(row));
}

function fields({ properties, required = [] }) {
  const name = (key) => (required.includes(key) ? key : `${key}?`);
  return table(Object.entries(properties).map(([key, field]) => [name(key), typeOf(field), field.description]));
}

function trial(path, request) {
  const example = request && JSON.stringify(request.examples[0]);
  const body = request && element("textarea", { rows: 2, spellcheck: false, ariaLabel: "Body", value: example });
  const output = element("pre", { hidden: true });
  async function onclick() {
    try {
      const response = await send(`.${path}`, body?.value);
      output.textContent = `${response.status} ${response.statusText}\n${await response.text()}`;
    } catch {
      output.textContent = "The server does not answer.";
    }
    output.hidden = false;
  }
  return [body ?? "", element("button", { onclick }, "Send"), output];
}

function section(path, method, { summary, requestBody, responses, security }) {
  const request = requestBody && resolve(schemaOf(requestBody));
  const statuses = Object.entries(responses).map(([status, each]) => [status, typeOf(schemaOf(each)), each.description]);
  if (security) byId("unlock").hidden = false;
  return element(
    "section",
    { className: "operation" },
    element("h2", {}, element("span", {}, method.toUpperCase()), ` ${path}`),
    element("p", {}, summary),
    request ? [element("h3", {}, "Request"), fields(request)] : [],
    element("h3", {}, "Responses"),
    table(statuses),
    trial(path, request),
  );
}

byId("about").textContent = `${api.info.title} ${api.info.version}`;
for (const [path, methods] of Object.entries(api.paths)) {
  for (const [method, operation] of Object.entries(methods)) byId("operations").append(section(path, method, operation));
}
const types = Object.entries(api.components.schemas).flatMap(([name, each]) => [element("h3", {}, name), fields(each)]);
byId("operations").append(element("section", {}, element("h2", {}, "Types"), types));
