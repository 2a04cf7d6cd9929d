// Buttons that change something, and the questions and notices around them.

import { canWrite } from "./api.js";
import { h } from "./dom.js";

export const refresh = () => dispatchEvent(new Event("refresh"));

export function go(hash) {
  location.hash = hash;
}

export function toast(text, level = "ok") {
  const element = h("div.toast", { class: level }, text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), level === "ok" ? 4000 : 12000);
}

/** Shows a modal dialog. `content` is given the function that closes it, whose argument is the result. */
export function dialog(title, content) {
  return new Promise((resolve) => {
    const element = h("dialog", { "aria-label": title });
    const close = (result) => {
      resolve(result);
      element.close();
    };
    element.append(h("div.dialog", h("h2", title), content(close)));
    element.addEventListener("close", () => {
      element.remove();
      resolve();
    });
    document.body.append(element);
    element.showModal();
  });
}

const ask = (label, question, style) =>
  dialog(`${label}?`, (close) => [
    h("p", question),
    h("div.actions.end",
      h("button", { onclick: () => close(false), autofocus: true }, "Go back"),
      h("button", { class: style ?? "primary", onclick: () => close(true) }, label)),
  ]);

/** Nothing at all for a read-only visitor. `perform` may return a notice to show. */
export function action(label, perform, { style, question } = {}) {
  async function onclick({ currentTarget: button }) {
    if (button.ariaBusy || (question && !(await ask(label, question, style)))) return;
    button.ariaBusy = "true";
    try {
      const notice = await perform();
      if (typeof notice === "string") toast(notice);
    } catch (error) {
      toast(error.message, "error");
    }
    button.ariaBusy = null;
    refresh();
  }
  return canWrite() && h("button", { class: style, onclick, "data-key": label }, label);
}
