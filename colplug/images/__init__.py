"""Images on their way into a table and out of it. Pillow is imported only when one is decoded."""
