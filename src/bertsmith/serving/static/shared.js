// What both pages need.

export const byId = (id) => document.getElementById(id);

// Makes an element. Strings among its children become text nodes, so that none is ever read as HTML.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) made.append(child);
  return made;
}

// Sends a GET, or with a body a POST. The path is relative, so that a proxy may put the server below a prefix.
export function send(path, body) {
  const key = byId("key").value.trim();
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...(body && { "Content-Type": "application/json" }) };
  return fetch(path, { method: body ? "POST" : "GET", headers, body });
}
