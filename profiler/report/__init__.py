"""What a run recorded, as a summary and a page. Private."""
