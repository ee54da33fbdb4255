"""What a process keeps in memory of a table. All of it is derived, and follows other writers."""
