"""Generate SQL under a left-recursive grammar.  Usage: python bnf_grammar.py [MODEL]"""

import sys

import constrain

QUERY_GRAMMAR = constrain.grammar("""
<query>   ::= "SELECT " <columns> " FROM books WHERE year > " [0-9]{4} ";"
<columns> ::= <columns> ", " <column> | <column>
<column>  ::= "title" | "author" | "year"
""")

llm = constrain.load(*sys.argv[1:])
table_description = "The table books has the columns title, author and year."
question = f"{table_description} Write SQL for the title and author of books after 1990."
messages = [{"role": "user", "content": question}]
print(constrain.generate(llm, QUERY_GRAMMAR, messages, max_tokens=40, temperature=0).text)
