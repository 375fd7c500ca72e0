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
import { PathExt } from '@jupyterlab/coreutils';
import { IFileBrowserFactory } from '@jupyterlab/filebrowser';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { Explorer } from './lab/explorer';
import { Readers } from './lab/file-reader';
import { addFileViewers } from './lab/file-viewer';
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
  browsers: IFileBrowserFactory | null,
): void {
  const preferences = followPreferences(settings, themes);
  const subjectOf = (panel: NotebookPanel) => {
    const link = KernelLink.of(panel.sessionContext, preferences);
    const notebook = new NotebookHost(panel, link, (id) => app.shell.activateById(id));
    return { link, notebook, name: () => PathExt.basename(panel.context.path) };
  };
  const newExplorer = (place: string) => {
    const explorer = new Explorer(preferences, place);
    const follow = () => {
      const current = notebooks.currentWidget;
      explorer.setSubject(current && !current.isDisposed ? subjectOf(current) : null);
    };
    notebooks.currentChanged.connect(follow, explorer);
    notebooks.activeCellChanged.connect(() => explorer.redraw(), explorer);
    follow();
    return explorer;
  };

  const side = newExplorer('side');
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
      void (wide.currentWidget?.isVisible ? wide.currentWidget.content : side).tune();
    },
  });
  app.commands.addCommand(COMMANDS.showPanel, { label: `Show ${TITLE}`, execute: showPanel });
  app.commands.addCommand(COMMANDS.openInMain, {
    label: `Open ${TITLE} in the Main Area`,
    isVisible: () => hasMainArea,
    execute: async () => {
      let widget = wide.currentWidget;
      if (!widget) {
        widget = new MainAreaWidget({ content: newExplorer('main') });
        widget.id = 'dlprof-main';
        widget.title.label = TITLE;
        widget.title.icon = gaugeIcon;
        app.shell.add(widget, 'main', { mode: 'split-right' });
        await wide.add(widget);
      }
      app.shell.activateById(widget.id);
    },
  });
  const expand = async () => {
    await app.commands.execute(COMMANDS.openInMain);
    wide.currentWidget?.content.takeOver(side);
  };
  side.onExpand = hasMainArea ? () => void expand() : null;
  side.redraw();
  notebooks.activeCellChanged.connect(() =>
    app.commands.notifyCommandChanged(COMMANDS.profileCell),
  );
  Object.values(COMMANDS).forEach((command) => palette?.addItem({ command, category: TITLE }));

  addFileViewers(app, new Readers(app.serviceManager, notebooks, preferences), browsers, restorer);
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

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN,
  description: 'Shows PyTorch profiles beside the notebook, with sliders for its threads.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [
    ILayoutRestorer,
    ICommandPalette,
    ISettingRegistry,
    IThemeManager,
    IFileBrowserFactory,
  ],
  activate,
};

export default plugin;
