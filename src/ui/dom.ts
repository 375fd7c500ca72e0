export type Child = Node | string | null | false | undefined;
type Attributes = Record<string, string | number | boolean | undefined | ((event: never) => void)>;

/** Builds an element. Strings become text nodes, so a name from a model is never parsed as HTML. */
export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  attributes: Attributes = {},
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') {
      element.addEventListener(name.slice('on'.length), value as EventListener);
    } else if (name.startsWith('aria-') ? value !== undefined : value || value === 0) {
      element.setAttribute(name, String(value));
    }
  }
  fill(element, ...children);
  return element;
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren(...children.filter((child): child is Node | string => !!child));
}

/** A double click counts once, also if another button has taken its place by the second click. */
export function button(label: string, press: () => void, attributes: Attributes = {}) {
  const onclick = (event: MouseEvent) => event.detail > 1 || press();
  return h('button', { type: 'button', class: 'dlprof-button', onclick, ...attributes }, label);
}

/** Redraws, then gives the focus back to the control with the same `data-key`. */
export function keepingFocus(container: HTMLElement, redraw: () => void): void {
  const active = document.activeElement as HTMLElement | null;
  const key = container.contains(active) ? active?.dataset.key : undefined;
  redraw();
  if (key) {
    const controls = container.querySelectorAll<HTMLElement>('[data-key]');
    [...controls].find((control) => control.dataset.key === key)?.focus();
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
