"""Recording and closed-loop driving in the MetaDrive simulator, without a GPU or a display."""
