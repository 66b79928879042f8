// What a node is known by. Its id changes when it is pasted or unpacked, so it carries a mark among its properties.

export const MARK = "weightloom_mark";

export const newMark = () => Math.random().toString(36).slice(2, 10);
export const markOf = (node) => node.properties?.[MARK];
export const isOurs = (node) => node.comfyClass?.startsWith("Weightloom");

/** A node's mark. Giving it one changes the workflow. */
export const marked = (node) => (node.properties[MARK] ??= newMark());

/** A node in a subgraph that is used twice has one for each use. */
export const identityOf = ({ id, node, use }) => `${node.comfyClass} ${markOf(node) ?? `#${id}`} ${use}`;

/** The entry that one from an earlier state of the workflow has become, if it is still there. */
export function followed(entries, earlier) {
  return earlier && [...entries.values()].find((entry) => identityOf(entry) === identityOf(earlier));
}
