"""Why a passage matched, and how that is shown."""
