"""`dsrun advise`: watches a command, and says whether dsrun would pay."""
