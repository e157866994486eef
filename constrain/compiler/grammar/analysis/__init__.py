"""Grammar analyses: lexeme assignment, regex recursion elimination and shortest completions."""
