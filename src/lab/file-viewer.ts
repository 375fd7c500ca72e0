/** "Open With" for logs, traces and saved profiles, and the same for a folder of ranks. */
import type { ILayoutRestorer, JupyterFrontEnd } from '@jupyterlab/application';
import { MainAreaWidget, WidgetTracker } from '@jupyterlab/apputils';
import { PathExt } from '@jupyterlab/coreutils';
import {
  ABCWidgetFactory,
  type DocumentRegistry,
  DocumentWidget,
  TextModelFactory,
} from '@jupyterlab/docregistry';
import type { IFileBrowserFactory } from '@jupyterlab/filebrowser';
import type { Explorer } from './explorer';
import type { Readers } from './file-reader';
import { gaugeIcon } from './icon';

const FACTORY = 'PyTorch Profiler';
const MODEL = 'dlprof-path';
const OPEN_FOLDER = 'dlprof-jupyter:open-folder';

/** With no file format, Lab does not download the content, which may be gigabytes. */
class PathOnlyModelFactory extends TextModelFactory {
  override get name(): string {
    return MODEL;
  }

  override get fileFormat(): null {
    return null;
  }
}

class ViewerFactory extends ABCWidgetFactory<DocumentWidget<Explorer>> {
  constructor(private readonly readers: Readers) {
    super({
      name: FACTORY,
      modelName: MODEL,
      // Content decides what a file is, so the viewer is offered for any name.
      fileTypes: ['dlprof', '*'],
      defaultFor: ['dlprof'],
      readOnly: true,
    });
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget<Explorer> {
    // There is nothing to save, and a checkpoint would copy the whole file.
    const nothing = () => Promise.resolve();
    Object.assign(context, { save: nothing, createCheckpoint: nothing });
    const view = this.readers.view(context.localPath);
    // In a rename, Lab reports a changed file just before it changes the path.
    const follow = () => queueMicrotask(() => view.follow(context.localPath));
    context.pathChanged.connect(follow, view.explorer);
    context.fileChanged.connect(follow, view.explorer);
    const widget = new DocumentWidget({ content: view.explorer, context });
    widget.title.icon = gaugeIcon;
    return widget;
  }
}

export function addFileViewers(
  app: JupyterFrontEnd,
  readers: Readers,
  browsers: IFileBrowserFactory | null,
  restorer: ILayoutRestorer | null,
): void {
  const factory = new ViewerFactory(readers);
  app.docRegistry.addFileType({
    name: 'dlprof',
    displayName: 'Saved profile',
    extensions: ['.dlprof'],
    icon: gaugeIcon,
  });
  app.docRegistry.addModelFactory(new PathOnlyModelFactory());
  app.docRegistry.addWidgetFactory(factory);
  const viewers = new WidgetTracker<DocumentWidget<Explorer>>({ namespace: 'dlprof-files' });
  factory.widgetCreated.connect((_, widget) => {
    widget.context.pathChanged.connect(() => void viewers.save(widget), widget);
    void viewers.add(widget);
  });
  void restorer?.restore(viewers, {
    command: 'docmanager:open',
    args: (widget) => ({ path: widget.context.path, factory: FACTORY }),
    name: (widget) => widget.context.path,
    when: app.serviceManager.ready,
  });
  addFolderViewer(app, readers, browsers, restorer);
}

function addFolderViewer(
  app: JupyterFrontEnd,
  readers: Readers,
  browsers: IFileBrowserFactory | null,
  restorer: ILayoutRestorer | null,
): void {
  const folders = new WidgetTracker<MainAreaWidget<Explorer>>({ namespace: 'dlprof-folders' });
  const selected = () => [...(browsers?.tracker.currentWidget?.selectedItems() ?? [])].at(0)?.path;
  app.commands.addCommand(OPEN_FOLDER, {
    label: `Open in ${FACTORY}`,
    icon: gaugeIcon,
    execute: async (args) => {
      const path = (args.path as string | undefined) ?? selected();
      if (!path) {
        return;
      }
      let widget = folders.find(({ title }) => title.caption === path);
      if (!widget) {
        widget = new MainAreaWidget({ content: readers.view(path).explorer });
        const title = { label: PathExt.basename(path), caption: path, icon: gaugeIcon };
        Object.assign(widget.content.title, title);
        app.shell.add(widget, 'main');
        await folders.add(widget);
      }
      app.shell.activateById(widget.id);
    },
  });
  const selector = '.jp-DirListing-item[data-isdir="true"]';
  app.contextMenu.addItem({ command: OPEN_FOLDER, selector, rank: 1.5 });
  void restorer?.restore(folders, {
    command: OPEN_FOLDER,
    args: ({ title }) => ({ path: title.caption }),
    name: ({ title }) => title.caption,
    when: app.serviceManager.ready,
  });
}
