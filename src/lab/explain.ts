import type { KernelLink } from './link';

/** Why there is nothing to show, and what to do about it. */
export function explain(link: KernelLink): [title: string, advice: string] {
  switch (link.status) {
    case 'no-kernel':
      return ['No kernel', 'Start a Python kernel for this notebook.'];
    case 'dead':
      return ['The kernel has died', 'Restart it. Profiles that were not saved went with it.'];
    case 'not-python':
      return ['Not a Python kernel', 'Switch to a Python kernel that has PyTorch.'];
    case 'missing':
      return [
        'This kernel does not have dlprof-jupyter',
        "Install the package in the kernel's environment, then try again.",
      ];
    case 'mismatch':
      return [
        'This kernel has another version of dlprof-jupyter',
        'Install the same version for JupyterLab and the kernel, then restart both.',
      ];
    case 'failed':
      return [
        'The kernel could not load dlprof-jupyter',
        link.detail.startsWith('No module named')
          ? `${link.detail}. Install the package there with its dependencies, or change the kernel.`
          : link.detail,
      ];
    default:
      return link.busy
        ? ['The kernel is busy', 'The panel connects when the running cell ends.']
        : ['Connecting to the kernel…', ''];
  }
}
