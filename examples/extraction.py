"""Extract typed records from texts.  Usage: python extraction.py [MODEL]"""

import sys

from pydantic import BaseModel, Field

import constrain


class Order(BaseModel):
    customer: constrain.Verbatim = Field(description="The name of the person ordering")
    quantity: int = Field(ge=1, le=999)


texts = {
    "A-1": "Hello, this is Ada Lovelace. Please send 12 notebooks.",
    "A-2": "",
    "A-3": "Three fountain pens, please. Thanks, Mary Shelley",
}
for record in constrain.extract(constrain.load(*sys.argv[1:]), Order, texts):
    print(record.id, record.status, repr(record.value), record.spans)
