/** "Open With" for logs, traces and saved profiles. A kernel of its own reads the file. */
import { SessionContext, SessionContextDialogs } from '@jupyterlab/apputils';
import {
  ABCWidgetFactory,
  type DocumentRegistry,
  DocumentWidget,
  TextModelFactory,
} from '@jupyterlab/docregistry';
import type { INotebookTracker } from '@jupyterlab/notebook';
import type { ServiceManager } from '@jupyterlab/services';
import { messageOf } from '../ui/dom';
import { Explorer } from './explorer';
import { reportFailure } from './host';
import { gaugeIcon } from './icon';
import { KernelLink } from './link';
import type { Preferences } from './preferences';

export const FACTORY = 'PyTorch Profiler';
const MODEL = 'dlprof-path';

/** With no file format, Lab does not download the content, which may be gigabytes. */
class PathOnlyModelFactory extends TextModelFactory {
  override get name(): string {
    return MODEL;
  }

  override get fileFormat(): null {
    return null;
  }
}

export class ViewerFactory extends ABCWidgetFactory<DocumentWidget<Explorer>> {
  constructor(
    private readonly services: ServiceManager.IManager,
    private readonly notebooks: INotebookTracker,
    private readonly preferences: Preferences,
  ) {
    super({
      name: FACTORY,
      modelName: MODEL,
      // Content decides what a file is, so the viewer is offered for any name.
      fileTypes: ['dlprof', '*'],
      defaultFor: ['dlprof'],
      readOnly: true,
    });
  }

  register(registry: DocumentRegistry): void {
    registry.addFileType({
      name: 'dlprof',
      displayName: 'Saved profile',
      extensions: ['.dlprof'],
      icon: gaugeIcon,
    });
    registry.addModelFactory(new PathOnlyModelFactory());
    registry.addWidgetFactory(this);
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget<Explorer> {
    const { sessions, kernels, kernelspecs } = this.services;
    const name = context.localPath.split('/').at(-1) ?? '';
    // The kernel starts in the folder of this path. A stable path finds it again after a reload.
    const session = new SessionContext({
      kernelManager: kernels,
      sessionManager: sessions,
      specsManager: kernelspecs,
      path: `${context.localPath}.dlprof-viewer`,
      name: `Profiler: ${name}`,
      type: 'dlprof',
      kernelPreference: { name: this.pythonKernel(), shutdownOnDispose: true },
    });
    const link = KernelLink.of(session, this.preferences);
    const content = new Explorer(this.preferences);
    let [askedIn, failure] = [-1, ''];
    link.changed.connect(() => {
      if (link.status === 'ready' && askedIn !== link.generation) {
        [askedIn, failure] = [link.generation, ''];
        link.request({ type: 'open', path: `./${name}` }).catch((error: unknown) => {
          failure = messageOf(error);
          content.redraw();
        });
      }
    });
    content.setSubject({
      link,
      placeholder: () => (failure ? ['This file cannot be shown', failure] : ['Reading…', name]),
      selectKernel: () => reportFailure(new SessionContextDialogs().selectKernel(session)),
    });
    void session.initialize();
    const widget = new DocumentWidget({ content, context });
    widget.title.icon = gaugeIcon;
    widget.disposed.connect(() => session.dispose());
    return widget;
  }

  /** The notebook's kind first: the default is often Lab's own environment, without torch. */
  private pythonKernel(): string | undefined {
    const specs = this.services.kernelspecs.specs;
    const notebooks = this.notebooks.currentWidget?.sessionContext.session?.kernel?.name;
    const names = [notebooks ?? '', specs?.default ?? '', ...Object.keys(specs?.kernelspecs ?? {})];
    return names.find((name) => specs?.kernelspecs[name]?.language === 'python') ?? 'python3';
  }
}
