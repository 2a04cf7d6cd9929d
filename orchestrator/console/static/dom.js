// Builds and updates elements. Strings only ever become text nodes, so users' text is never read as markup.

const SVG_TAGS = new Set(["svg", "rect", "title"]);
const EVENTS = ["onclick", "onsubmit", "onchange"];

/** h("a.button", {href}, ...children). The attributes may be left out. Null and false children are dropped. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (EVENTS.includes(name)) element[name] = value;
    else if (name === "style") element.style.cssText = value;
    else if (name === "class") classes.push(value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.setAttribute("class", classes.join(" "));
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Changes only what differs, so that a refresh keeps focus, selection, typed text and open details. */
export function render(parent, ...children) {
  patchChildren(parent, h("div", children));
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// An element with a `data-key` is never reused for another, so a focused button cannot come to mean something else.
function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (!keys.has(keyOf(old))) old.remove();
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (old && keyOf(old) === keyOf(fresh)) patch(old, fresh);
    else parent.insertBefore(fresh, old ?? null);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "aria-busy" || value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of EVENTS) old[name] = fresh[name];
  patchChildren(old, fresh);
}
