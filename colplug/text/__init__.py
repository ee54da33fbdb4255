"""Text as people mean it, whichever characters it was typed or extracted with."""
