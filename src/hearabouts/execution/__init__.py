"""How a call runs: its executor, progress reports, cancellation and cache lease."""
