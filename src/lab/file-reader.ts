/** A kernel for each open file or folder. It reads again after a change, and ends with its last view. */
import { SessionContext, SessionContextDialogs } from '@jupyterlab/apputils';
import { PathExt } from '@jupyterlab/coreutils';
import type { INotebookTracker } from '@jupyterlab/notebook';
import type { Contents, ServiceManager } from '@jupyterlab/services';
import { messageOf } from '../ui/dom';
import { Explorer, type Subject } from './explorer';
import { reportFailure } from './host';
import { KernelLink } from './link';
import type { Preferences } from './preferences';

const LOOK_EVERY_MS = 1500;

class Reader {
  readonly explorers = new Set<Explorer>();
  readonly subject: Subject;
  private readonly timer = setInterval(() => void this.check(false), LOOK_EVERY_MS);
  private readIn = -1;
  private stamps = { read: '', seen: '' };
  private failure = '';
  private isReading = false;

  constructor(
    readonly path: string,
    private readonly link: KernelLink,
    private readonly contents: Contents.IManager,
  ) {
    const name = PathExt.basename(path);
    this.subject = {
      link,
      name: () => name,
      placeholder: () =>
        this.failure ? ['This file cannot be shown', this.failure] : ['Reading…', name],
      caveat: () =>
        this.stamps.seen === this.stamps.read
          ? ''
          : 'It has changed since it was read, and is read again once it stops changing.',
      selectKernel: () => reportFailure(new SessionContextDialogs().selectKernel(link.session)),
    };
    link.changed.connect(() => void (this.readIn !== link.generation && this.check(true)));
  }

  /** A log that is still growing is read again only if `now`. */
  async check(now: boolean): Promise<void> {
    const isShown = [...this.explorers].some(({ isVisible }) => isVisible);
    if (this.link.status !== 'ready' || this.isReading || !(now || isShown)) {
      return;
    }
    this.isReading = true;
    const [stamp, { read, seen }] = [await this.stamp(), this.stamps];
    this.stamps.seen = stamp;
    if (this.readIn !== this.link.generation || (stamp !== read && (now || stamp === seen))) {
      [this.readIn, this.failure, this.stamps.read] = [this.link.generation, '', stamp];
      this.redraw();
      await this.link
        .request({ type: 'open', path: `./${PathExt.basename(this.path)}` })
        .catch((error: unknown) => (this.failure = messageOf(error)));
    }
    this.isReading = false;
    this.redraw();
  }

  dispose(): void {
    clearInterval(this.timer);
    this.link.session.dispose();
  }

  private redraw(): void {
    this.explorers.forEach((explorer) => explorer.redraw());
  }

  private async stamp(): Promise<string> {
    try {
      const found = await this.contents.get(this.path, { content: false });
      const files =
        found.type === 'directory'
          ? ((await this.contents.get(this.path)).content as Contents.IModel[])
          : [found];
      return JSON.stringify(files.map((one) => [one.name, one.size, one.last_modified]).sort());
    } catch {
      return 'gone';
    }
  }
}

export interface FileView {
  explorer: Explorer;
  /** The file has changed, or has moved to this path. */
  follow(path: string): void;
}

export class Readers {
  private readonly open = new Map<string, Reader>();

  constructor(
    private readonly services: ServiceManager.IManager,
    private readonly notebooks: INotebookTracker,
    private readonly preferences: Preferences,
  ) {}

  view(path: string): FileView {
    const explorer = new Explorer(this.preferences, 'file');
    let reader = this.join(path, explorer);
    explorer.disposed.connect(() => this.leave(reader, explorer));
    return {
      explorer,
      follow: (now) => {
        if (now !== reader.path) {
          this.leave(reader, explorer);
          reader = this.join(now, explorer);
        }
        void reader.check(true);
      },
    };
  }

  private join(path: string, explorer: Explorer): Reader {
    const reader = this.open.get(path) ?? this.start(path);
    this.open.set(path, reader);
    reader.explorers.add(explorer);
    explorer.setSubject(reader.subject);
    return reader;
  }

  private leave(reader: Reader, explorer: Explorer): void {
    reader.explorers.delete(explorer);
    if (reader.explorers.size === 0) {
      this.open.delete(reader.path);
      reader.dispose();
    }
  }

  private start(path: string): Reader {
    const { sessions, kernels, kernelspecs, contents } = this.services;
    // The kernel starts in the folder of this path. A stable path finds it again after a reload.
    const session = new SessionContext({
      kernelManager: kernels,
      sessionManager: sessions,
      specsManager: kernelspecs,
      path: `${path}.dlprof-viewer`,
      name: `Profiler: ${PathExt.basename(path)}`,
      type: 'dlprof',
      kernelPreference: { name: this.pythonKernel(), shutdownOnDispose: true },
    });
    const reader = new Reader(path, KernelLink.of(session, this.preferences), contents);
    void session.initialize();
    return reader;
  }

  /** The notebook's kind first: the default is often Lab's own environment, without torch. */
  private pythonKernel(): string | undefined {
    const specs = this.services.kernelspecs.specs;
    const notebooks = this.notebooks.currentWidget?.sessionContext.session?.kernel?.name;
    const names = [notebooks ?? '', specs?.default ?? '', ...Object.keys(specs?.kernelspecs ?? {})];
    return names.find((name) => specs?.kernelspecs[name]?.language === 'python') ?? 'python3';
  }
}
