"""Self-contained HTML reports, their charts, and the summaries that commands print."""
