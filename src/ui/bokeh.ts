interface Views {
  roots: { model: { document: { clear(): void } | null } }[];
  clear(): void;
}

/** The little of BokehJS that we use. */
export interface Bokeh {
  documents: unknown[];
  embed: { embed_item(item: unknown, target: HTMLElement): Promise<Views> };
}

/** Runs BokehJS on a private object, so that the user's own `window.Bokeh` is left alone. */
export function evaluateBokeh(script: string): Bokeh {
  const holder: { Bokeh?: Bokeh } = {};
  // The script comes from the live kernel's installed package, never from a notebook or a profile.
  // eslint-disable-next-line @typescript-eslint/no-implied-eval
  new Function(script).call(holder);
  if (!holder.Bokeh) {
    throw new Error("The kernel's BokehJS did not load.");
  }
  return holder.Bokeh;
}

/** In pixels, so that its place can be kept free before it is drawn. */
export function heightOf(item: unknown): number {
  const { doc } = item as { doc?: { roots: { attributes: { height?: number } }[] } };
  return doc?.roots[0].attributes.height ?? 0;
}

/** Draws a chart, and resolves to a function that frees it. */
export async function embed(bokeh: Bokeh, item: unknown, target: HTMLElement) {
  const views = await bokeh.embed.embed_item(item, target);
  const chart = views.roots[0]?.model.document;
  return () => {
    views.clear();
    const index = bokeh.documents.indexOf(chart);
    if (index >= 0) {
      bokeh.documents.splice(index, 1);
    }
  };
}

/** Draws charts out of sight and throws them away, so that the first real ones come quickly. */
export async function rehearse(bokeh: Bokeh, items: unknown[]): Promise<void> {
  const stage = document.createElement('div');
  stage.style.cssText = 'position:fixed;top:0;left:-400px;width:240px';
  document.body.append(stage);
  try {
    const charts = await Promise.all(items.map((item) => embed(bokeh, item, stage)));
    charts.forEach((free) => free());
  } finally {
    stage.remove();
  }
}
