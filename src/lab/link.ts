import type { ISessionContext } from '@jupyterlab/apputils';
import type { Kernel } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';
import type {
  Block,
  BokehReply,
  KernelMessage,
  KernelState,
  ProfileEntry,
  ReportEntry,
  Request,
  ThreadChange,
} from '../protocol';
import { type Bokeh, evaluateBokeh, rehearse } from '../ui/bokeh';
import { Channel, loadBridge, type Reply } from './channel';
import type { Preferences } from './preferences';

export type LinkStatus =
  'no-kernel' | 'dead' | 'connecting' | 'not-python' | 'missing' | 'mismatch' | 'failed' | 'ready';

const MOST_CACHED_VIEWS = 40;
const RETRY_MS = 300;
let generations = 0;
let loadedBokeh: { version: string; bokeh: Bokeh } | null = null;

/** A session's connection to its kernel's end. Nothing is sent until somebody watches or asks. */
export class KernelLink {
  private static readonly links = new WeakMap<ISessionContext, KernelLink>();

  readonly changed = new Signal<this, void>(this);
  status: LinkStatus = 'connecting';
  detail = '';
  state: KernelState | null = null;
  /** No two kernel lifetimes share one, in any link: profile ids start again in each. */
  generation = ++generations;

  private channel: Channel | null = null;
  private connecting: Promise<void> | null = null;
  private bokehLoading: Promise<Bokeh> | null = null;
  private afterRestart: ThreadChange | null = null;
  private readonly watchers = new Set<object>();
  private readonly views = new Map<string, Promise<Block[]>>();

  static of(session: ISessionContext, preferences: Preferences): KernelLink {
    const link = this.links.get(session) ?? new KernelLink(session, preferences);
    this.links.set(session, link);
    return link;
  }

  private constructor(
    readonly session: ISessionContext,
    private readonly preferences: Preferences,
  ) {
    const announce = () => this.announce();
    preferences.changed.connect(announce);
    session.propertyChanged.connect(() => this.changed.emit());
    session.kernelChanged.connect(() => this.reset(true));
    session.statusChanged.connect((_, status) => this.onStatus(status));
    session.connectionStatusChanged.connect((_, status) => {
      // Messages were lost while the socket was down, and the kernel may be another by now.
      if (status === 'connecting' && this.channel) {
        this.reset(false);
      }
    });
    session.disposed.connect(() => {
      preferences.changed.disconnect(announce);
      this.watchers.clear();
      this.reset(true);
    });
  }

  get busy(): boolean {
    return this.kernel?.status === 'busy';
  }

  watch(watcher: object, visible: boolean): void {
    if (visible === this.watchers.has(watcher)) {
      return;
    }
    if (visible) {
      this.watchers.add(watcher);
    } else {
      this.watchers.delete(watcher);
    }
    if (this.channel) {
      this.announce();
    } else if (visible) {
      void this.connect();
    }
  }

  /** Resolves once `status` is settled. After a refusal, calling it tries again. */
  connect(): Promise<void> {
    if (!this.channel && !this.connecting) {
      const attempt = this.open(this.generation).finally(() => {
        this.connecting = this.connecting === attempt ? null : this.connecting;
      });
      this.connecting = attempt;
    }
    return this.connecting ?? Promise.resolve();
  }

  async request(request: Request, onOutput?: (text: string) => void): Promise<Reply> {
    // With a channel this sends at once, which keeps the request ahead of the next cell.
    if (!this.channel) {
      await this.connect();
    }
    if (!this.channel) {
      throw new Error('The panel is not connected to a kernel that has dlprof-jupyter.');
    }
    return this.channel.request(request, onOutput);
  }

  view({ id, revision }: ProfileEntry, view: string, choice: number | null = null) {
    const { dark } = this.preferences.values;
    return this.cached([revision, view, dark, choice], {
      type: 'view',
      profile: id,
      view,
      dark,
      choice,
    });
  }

  report({ kind, revision }: ReportEntry, choice: number | null) {
    const { dark } = this.preferences.values;
    return this.cached([revision, kind, dark, choice], { type: 'report', kind, dark, choice });
  }

  bokeh(): Promise<Bokeh> {
    const known = loadedBokeh;
    this.bokehLoading ??= this.request({ type: 'bokeh', known_version: known?.version ?? null })
      .then((reply) => {
        const { version, script, rehearsal } = reply.value as BokehReply;
        if (known && script === null) {
          return known.bokeh;
        }
        loadedBokeh = { version, bokeh: evaluateBokeh(script ?? '') };
        void rehearse(loadedBokeh.bokeh, rehearsal);
        return loadedBokeh.bokeh;
      })
      .catch((error: unknown) => {
        this.bokehLoading = null;
        throw error;
      });
    return this.bokehLoading;
  }

  async restartWith(change: ThreadChange): Promise<void> {
    this.afterRestart = change;
    await this.session.restartKernel();
    await this.connect();
  }

  private get kernel(): Kernel.IKernelConnection | null {
    return this.session.session?.kernel ?? null;
  }

  private cached(identity: unknown[], request: Request): Promise<Block[]> {
    const key = JSON.stringify(identity);
    const ask = async () => (await this.request(request)).value as Block[];
    return this.views.get(key) ?? this.remember(key, ask());
  }

  private remember(key: string, blocks: Promise<Block[]>): Promise<Block[]> {
    this.views.set(key, blocks);
    blocks.catch(() => this.views.get(key) === blocks && this.views.delete(key));
    for (const oldest of [...this.views.keys()].slice(0, -MOST_CACHED_VIEWS)) {
      this.views.delete(oldest);
    }
    return blocks;
  }

  private async open(generation: number): Promise<void> {
    const kernel = this.kernel;
    const outdated = () => generation !== this.generation;
    if (!kernel || kernel.status === 'dead') {
      return this.settle(kernel ? 'dead' : 'no-kernel');
    }
    this.settle('connecting');
    if (kernel.status.endsWith('restarting') || kernel.connectionStatus !== 'connected') {
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      return outdated() ? undefined : this.open(generation);
    }
    try {
      const language = (await kernel.spec)?.language ?? (await kernel.info).language_info.name;
      if (outdated() || language.toLowerCase() !== 'python') {
        return outdated() ? undefined : this.settle('not-python');
      }
      const refusal = await loadBridge(kernel);
      if (outdated()) {
        return;
      }
      if (refusal) {
        // A cell that fails takes the requests queued behind it along.
        const { status, detail } = refusal;
        return status === 'aborted' ? this.open(generation) : this.settle(status, detail);
      }
    } catch (error) {
      return outdated() ? undefined : this.settle('failed', String(error));
    }
    this.channel = new Channel(kernel, (message) => this.onPush(message));
    if (this.afterRestart) {
      this.channel.request({ type: 'threads', ...this.afterRestart }).catch(() => undefined);
      this.afterRestart = null;
    }
    this.announce();
  }

  private announce(): void {
    const { dark, historySize } = this.preferences.values;
    const visible = this.watchers.size > 0;
    this.channel
      ?.request({ type: 'watch', visible, dark, history_size: historySize })
      .catch(() => undefined);
    if (this.channel && visible) {
      // Now, so that the first profile does not wait for it. A failure shows when it is needed.
      this.bokeh().catch(() => undefined);
    }
  }

  private onPush(message: KernelMessage): void {
    if (message.type === 'blocks') {
      const key = JSON.stringify([message.revision, message.view, message.dark, null]);
      void this.remember(key, Promise.resolve(message.blocks));
    } else if (message.type === 'state') {
      this.state = message;
      this.settle('ready');
    }
  }

  private onStatus(status: Kernel.Status): void {
    if (status === 'dead' || status.endsWith('restarting')) {
      this.reset(false);
    } else if (this.status === 'connecting') {
      this.changed.emit();
    }
  }

  private reset(kernelLives: boolean): void {
    this.channel?.close(kernelLives);
    this.channel = this.connecting = this.bokehLoading = this.state = null;
    this.views.clear();
    this.generation = ++generations;
    this.settle('connecting');
    if (this.watchers.size > 0) {
      void this.connect();
    }
  }

  private settle(status: LinkStatus, detail = ''): void {
    [this.status, this.detail] = [status, detail];
    this.changed.emit();
  }
}
