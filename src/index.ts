import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
  LabShell,
} from '@jupyterlab/application';
import {
  ICommandPalette,
  IThemeManager,
  MainAreaWidget,
  WidgetTracker,
} from '@jupyterlab/apputils';
import type { DocumentWidget } from '@jupyterlab/docregistry';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { Explorer } from './lab/explorer';
import { FACTORY, ViewerFactory } from './lab/file-viewer';
import { showHeat } from './lab/heat';
import { NotebookHost } from './lab/host';
import { gaugeIcon } from './lab/icon';
import { KernelLink } from './lab/link';
import { Preferences } from './lab/preferences';

const PLUGIN = 'dlprof-jupyter:plugin';
const TITLE = 'PyTorch Profiler';
const COMMANDS = {
  profileCell: 'dlprof-jupyter:profile-cell',
  autoTune: 'dlprof-jupyter:auto-tune',
  showPanel: 'dlprof-jupyter:show-panel',
  openInMain: 'dlprof-jupyter:open-in-main-area',
};

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
  settings: ISettingRegistry | null,
  themes: IThemeManager | null,
): void {
  const preferences = followPreferences(settings, themes);
  const subjectOf = (panel: NotebookPanel) => {
    const link = KernelLink.of(panel.sessionContext, preferences);
    return { link, notebook: new NotebookHost(panel, link, (id) => app.shell.activateById(id)) };
  };
  const newExplorer = () => {
    const explorer = new Explorer(preferences);
    const follow = () => {
      const current = notebooks.currentWidget;
      explorer.setSubject(current && !current.isDisposed ? subjectOf(current) : null);
    };
    notebooks.currentChanged.connect(follow, explorer);
    follow();
    return explorer;
  };

  const side = newExplorer();
  side.id = 'dlprof-panel';
  side.title.icon = gaugeIcon;
  side.title.caption = TITLE;
  side.node.setAttribute('role', 'region');
  side.node.setAttribute('aria-label', TITLE);
  app.shell.add(side, 'right', { rank: 200 });
  restorer?.add(side, side.id);

  // Notebook 7 has room for one document, and ignores a second.
  const hasMainArea = app.shell instanceof LabShell;
  const wide = new WidgetTracker<MainAreaWidget<Explorer>>({ namespace: 'dlprof-main' });
  void restorer?.restore(wide, { command: COMMANDS.openInMain, name: () => 'profiler' });
  const showPanel = () => {
    if (!side.isVisible && !wide.currentWidget?.isVisible) {
      app.shell.activateById(side.id);
    }
  };
  notebooks.widgetAdded.connect((_, panel) => {
    showHeat(panel, KernelLink.of(panel.sessionContext, preferences));
    void Promise.all([panel.context.ready, app.restored]).then(() => {
      const wishes = panel.model?.getMetadata('dlprof') as { open_panel?: boolean } | undefined;
      return wishes?.open_panel && showPanel();
    });
  });

  app.commands.addCommand(COMMANDS.profileCell, {
    label: 'Profile this cell',
    caption: 'Profile this cell',
    icon: (args) => (args.toolbar ? gaugeIcon : undefined),
    isVisible: () => notebooks.activeCell?.model.type === 'code',
    execute: () => {
      if (notebooks.currentWidget) {
        showPanel();
        subjectOf(notebooks.currentWidget).notebook.profile(null);
      }
    },
  });
  app.commands.addCommand(COMMANDS.autoTune, {
    label: 'Auto-tune threads',
    isEnabled: () => notebooks.currentWidget !== null,
    execute: () => {
      showPanel();
      (wide.currentWidget?.isVisible ? wide.currentWidget.content : side).tune();
    },
  });
  app.commands.addCommand(COMMANDS.showPanel, { label: `Show ${TITLE}`, execute: showPanel });
  app.commands.addCommand(COMMANDS.openInMain, {
    label: `Open ${TITLE} in the Main Area`,
    isVisible: () => hasMainArea,
    execute: async () => {
      let widget = wide.currentWidget;
      if (!widget) {
        widget = new MainAreaWidget({ content: newExplorer() });
        widget.id = 'dlprof-main';
        widget.title.label = TITLE;
        widget.title.icon = gaugeIcon;
        app.shell.add(widget, 'main', { mode: 'split-right' });
        await wide.add(widget);
      }
      app.shell.activateById(widget.id);
    },
  });
  side.onExpand = hasMainArea ? () => void app.commands.execute(COMMANDS.openInMain) : null;
  notebooks.activeCellChanged.connect(() =>
    app.commands.notifyCommandChanged(COMMANDS.profileCell),
  );
  Object.values(COMMANDS).forEach((command) => palette?.addItem({ command, category: TITLE }));

  addFileViewer(app, notebooks, preferences, restorer);
}

function followPreferences(settings: ISettingRegistry | null, themes: IThemeManager | null) {
  const preferences = new Preferences();
  const readTheme = () =>
    preferences.update({ dark: document.body.dataset.jpThemeLight === 'false' });
  themes?.themeChanged.connect(readTheme);
  readTheme();
  settings
    ?.load(PLUGIN)
    .then((loaded) => {
      const read = () => preferences.update(loaded.composite);
      loaded.changed.connect(read);
      read();
    })
    .catch((reason: unknown) => {
      console.warn(`${TITLE} could not load its settings, and uses the defaults.`, reason);
    });
  return preferences;
}

function addFileViewer(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  preferences: Preferences,
  restorer: ILayoutRestorer | null,
): void {
  const factory = new ViewerFactory(app.serviceManager, notebooks, preferences);
  const viewers = new WidgetTracker<DocumentWidget<Explorer>>({ namespace: 'dlprof-files' });
  factory.register(app.docRegistry);
  factory.widgetCreated.connect((_, widget) => void viewers.add(widget));
  void restorer?.restore(viewers, {
    command: 'docmanager:open',
    args: (widget) => ({ path: widget.context.path, factory: FACTORY }),
    name: (widget) => widget.context.path,
    when: app.serviceManager.ready,
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN,
  description: 'Shows PyTorch profiles beside the notebook, with sliders for its threads.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ILayoutRestorer, ICommandPalette, ISettingRegistry, IThemeManager],
  activate,
};

export default plugin;
