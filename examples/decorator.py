"""Constrain a completion function to a date.  Usage: python decorator.py [MODEL]"""

import sys

import constrain

llm = constrain.load(*sys.argv[1:])


@constrain.constrained(llm, constrain.regex(r"[12][0-9]{3}-[01][0-9]-[0-3][0-9]"))
def get_date(event):
    messages = [{"role": "user", "content": f"Give the date of {event} as YYYY-MM-DD."}]
    response = llm.create_chat_completion(messages, temperature=0)
    return response["choices"][0]["message"]["content"]


print(get_date("the first Moon landing"))
