"""The critical-path model of a step, for CPU ranks and GPU traces. It never imports torch."""
