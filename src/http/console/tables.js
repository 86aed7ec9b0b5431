// A table, a partition or a whole partitioned namespace, in tabs.

import { post, rows, server } from "./api.js";
import { copyable, element, failure, field, form, link, note, section, table } from "./dom.js";

const MAX_PARTITIONS = 2000;
const SHOWN_ROWS = 25;
const number = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 }).format;

/** @typedef {(id: string[]) => Promise<HTMLElement[]>} Tab */

/** @type {Tab} */
async function partitions(id) {
  const found = [];
  let page_token = null;
  do {
    const page = await post("partition", id, "list", { load_detailed_metadata: true, limit: 500, page_token });
    found.push(...page.partitions);
    page_token = page.page_token;
  } while (page_token && found.length < MAX_PARTITIONS);
  if (!found.length) return [section("", note("No partitions yet. The first rows will make one."))];

  // A damaged partition has no count.
  for (const partition of found) partition.num_rows ??= 0;
  found.sort((one, other) => other.num_rows - one.num_rows);
  const sizes = found.map((partition) => partition.num_rows);
  const total = sizes.reduce((sum, size) => sum + size);
  const largest = sizes[0];
  const figures = Object.entries({
    Partitions: number(found.length),
    Rows: number(total),
    "Median rows": number((sizes[(sizes.length - 1) >> 1] + sizes[sizes.length >> 1]) / 2),
    "Skew, largest to mean": total ? `${number((largest * found.length) / total)}×` : "none",
  }).map(([name, value]) => element("div", { className: "faint" }, element("b", {}, value), name));
  const row = (partition) => {
    const bar = element("div");
    bar.style.width = `${(100 * partition.num_rows) / (largest || 1)}%`;
    const name = Object.entries(partition.values).map(([key, value]) => `${key}=${value}`).join(", ");
    return [
      link(name || "adopted dataset", "table", "", ...partition.table_id),
      partition.spec_id,
      partition.version,
      partition.damage ? `damaged: ${partition.damage}` : number(partition.num_rows),
      element("div", { className: "bar" }, bar),
    ];
  };
  const cut = page_token && note(`Only the first ${number(found.length)} partitions by name are counted.`);
  return [
    section("", element("div", { className: "figures" }, ...figures), cut),
    section("", table(["Partition", "Spec", "Version", "Rows", "Size"], found.map(row))),
  ];
}

/** @type {(found: object[]) => HTMLElement} */
function rowTable(found) {
  const names = Object.keys(found[0] ?? {}).filter((name) => found.some((row) => row[name] !== null));
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value)).slice(0, 500);
  return table(names, found.map((row) => names.map((name) => row[name] !== null && text(row[name]))));
}

/** @type {Tab} */
async function preview(id) {
  const search = async ({ filter, words, vector }) => {
    const numbers = vector?.split(/[\s,[\]]+/).filter(Boolean).map(Number) ?? [];
    if (numbers.some(Number.isNaN)) throw new Error("A vector is numbers with commas between them.");
    const query = { k: SHOWN_ROWS, prefilter: true, filter: filter || null };
    if (numbers.length) query.vector = { single_vector: numbers };
    if (words) query.full_text_query = { string_query: { query: words } };
    return rowTable(await rows(id, query));
  };
  const fields = [
    field("Filter", "filter", { placeholder: "SQL, such as id > 100" }),
    field("Words", "words", { placeholder: "takes a full-text index" }),
    field("Vector", "vector", { placeholder: "0.1, 0.7, …" }),
  ];
  const searching = form("Search", fields, search);
  searching.lastChild.append(await search({}).catch(failure));
  return [section("", searching)];
}

/** @type {(type: { type: string, fields?: object[], length?: number }) => string} */
function typeName({ type, fields, length }) {
  const inner = fields?.map((child) => `${type === "struct" ? `${child.name}: ` : ""}${typeName(child.type)}`);
  return `${type}${inner ? `<${inner.join(", ")}>` : ""}${length ? `[${length}]` : ""}`;
}

/** @type {Tab} */
async function schema(id) {
  const { fields } = (await post("table", id, "describe", { load_detailed_metadata: true })).schema;
  const row = (column) => [column.name, typeName(column.type), column.nullable ? "yes" : "no"];
  return [section("", table(["Column", "Type", "Nullable"], fields.map(row)))];
}

/** @type {Tab} */
async function versions(id) {
  const page = await post("table", id, "version/list?descending=true&limit=100");
  const row = (it) => [it.version, new Date(it.timestamp_millis).toLocaleString()];
  return [section("The newest 100", table(["Version", "Written"], page.versions.map(row)))];
}

/** @type {Tab} */
async function indexes(id) {
  const row = (index) => [index.index_name, index.columns.join(", "), index.index_type, index.status];
  const found = (await post("table", id, "index/list")).indexes;
  return [section("", table(["Index", "Columns", "Type", "Status"], found.map(row)))];
}

/** @type {Tab} */
async function connect(id) {
  const quoted = JSON.stringify;
  const python = `import os

import lancedb

options = {"uri": ${quoted(server)}, "headers.x-api-key": os.environ["PENNON_API_KEY"]}
db = lancedb.connect_namespace("rest", options)
table = db.open_table(${quoted(id.at(-1))}, namespace_path=${quoted(id.slice(0, -1))})`;
  const advice = note("This opens one dataset: a table, a partition, or the partition that the key names.");
  return [section("LanceDB for Python", advice, copyable(python))];
}

const TABS = {
  namespace: { Partitions: partitions, Rows: preview, Schema: schema, Indexes: indexes, Connect: connect },
  table: { Rows: preview, Schema: schema, Versions: versions, Indexes: indexes, Connect: connect },
};

/** @type {(kind: "namespace" | "table", id: string[], asked: string) => Promise<HTMLElement[]>} */
export async function tableView(kind, id, asked) {
  const names = Object.keys(TABS[kind]);
  const chosen = names.includes(asked) ? asked : names[0];
  const tab = (name) =>
    Object.assign(link(name, kind, name, ...id), { ariaCurrent: name === chosen ? "page" : null });
  const content = await TABS[kind][chosen](id).catch((error) => [failure(error)]);
  return [element("nav", { className: "tabs" }, ...names.map(tab)), ...content];
}
