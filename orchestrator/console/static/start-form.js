// The form that starts a run, made from the JSON Schema of the job's parameters. The server does the checking.

import { dialog, go } from "./actions.js";
import { parseJson, post } from "./api.js";
import { h } from "./dom.js";
import { runHref } from "./parts.js";

/** Looks through a reference, and through "this or null". */
function resolve(schema, root) {
  if (typeof schema !== "object") return {};
  const { $ref, anyOf, ...rest } = schema;
  const choices = anyOf?.filter((choice) => choice.type !== "null");
  const inner = $ref ? root.$defs?.[$ref.split("/").pop()] : choices?.length === 1 && choices[0];
  return inner ? { ...resolve(inner, root), ...rest } : rest;
}

function fromJson(text, label) {
  try {
    return parseJson(text);
  } catch {
    throw new Error(`${label} is not valid JSON.`);
  }
}

function jsonOrText(text) {
  try {
    return parseJson(text);
  } catch {
    return text;
  }
}

/** The control for a value, and how its text is read. */
function control(schema, label, attributes) {
  const choices = schema.enum ?? (schema.type === "boolean" && [true, false]);
  const preset = typeof schema.default === "string" ? schema.default : JSON.stringify(schema.default ?? undefined);
  const options = { ...attributes, placeholder: preset };
  if (choices) {
    const items = choices.map((choice, index) => h("option", { value: index }, String(choice)));
    const blank = h("option", { value: "" }, preset ? `Default (${preset})` : "");
    return [h("select", attributes, blank, items), (index) => choices[index]];
  }
  if (schema.type === "array" || schema.type === "object") {
    const placeholder = preset ?? (schema.type === "array" ? "[ JSON list ]" : "{ JSON object }");
    return [h("textarea.mono", { ...options, placeholder, rows: 3 }), (text) => fromJson(text, label)];
  }
  if (schema.type === "integer" || schema.type === "number") {
    const limits = { min: schema.minimum, max: schema.maximum, step: schema.type === "number" ? "any" : 1 };
    return [h("input", { ...options, ...limits, type: "number" }), (text) => (/^-?[1-9]\d*$/.test(text) ? parseJson(text) : Number(text))];
  }
  if (schema.format === "date-time") {
    return [h("input", { ...options, type: "datetime-local" }), (text) => new Date(text).toISOString()];
  }
  const type = schema.writeOnly ? "password" : schema.format === "date" ? "date" : "text";
  return [h("input", { ...options, type, autocomplete: "off" }), schema.type ? String : jsonOrText];
}

function field(name, schema, required = false, custom = null) {
  const label = schema.title ?? name;
  const [input, parse] = custom ?? control(schema, label, { required });
  const element = h("label.field",
    h("span", label, !required && h("span.note", " optional")), input, schema.description && h("span.note", schema.description));
  return { element, entry: () => (input.value === "" ? [] : [[name, parse(input.value)]]) };
}

const values = (fields) => Object.fromEntries(fields.flatMap((one) => one.entry()));

function idsField({ ids, key_types }) {
  const parse = (text) => {
    if (text.trim().startsWith("[")) return fromJson(text, "Ids");
    const words = text.split(/[\n,]/).map((word) => word.trim()).filter(Boolean);
    return !key_types && words.every((word) => /^(0|-?[1-9]\d*)$/.test(word)) ? words.map(parseJson) : words;
  };
  const required = ids === "required";
  const description = `One on each line, separated by commas, or a JSON list.${required ? "" : " Left empty, the run reads every record."}`;
  return field("ids", { title: "Ids", description }, required, [h("textarea.mono", { required, rows: 3 }), parse]);
}

export function askToStart({ job, definition }) {
  const root = definition.params_schema ?? {};
  const { properties, required = [] } = resolve(root, root);
  const params = Object.entries(properties ?? {}).map(([name, schema]) => field(name, resolve(schema, root), required.includes(name)));
  const main = [
    !properties && field("params", { title: "Parameters", type: "object" }),
    definition.ids !== "refused" && idsField(definition),
  ].filter(Boolean);
  const more = [
    definition.source && field("limit", { title: "Limit", type: "integer", minimum: 0, description: "The most records to read." }),
    field("delay", { title: "Delay", type: "string", description: "Like 30s or 2h." }),
    field("id", { title: "Command id", type: "string", description: "The same id never starts a second run." }),
  ].filter(Boolean);
  const problem = h("p.bad", { role: "alert" });
  const submit = h("button.primary", "Start run");

  return dialog(`Start ${job}`, (close) => {
    async function onsubmit(event) {
      event.preventDefault();
      submit.disabled = true;
      try {
        const run = await post("runs", { job, params: values(params), ...values([...main, ...more]) });
        close();
        go(runHref(run.run_id));
      } catch (error) {
        problem.textContent = error.message;
      }
      submit.disabled = false;
    }
    return h("form.stack", { onsubmit },
      [...params, ...main].map(({ element }) => element),
      h("details", h("summary", "More options"), h("div.stack", more.map(({ element }) => element))),
      problem,
      h("div.actions.end", h("button", { type: "button", onclick: () => close() }, "Go back"), submit));
  });
}
