"""The HTTP routes of the help desk."""

from fastapi import FastAPI
from fastapi.responses import JSONResponse

import constrain
import desk

app = FastAPI()
app.post("/triage")(desk.triage_message)
app.get("/days")(desk.get_days_until)


@app.exception_handler(constrain.InvalidOutput)
def handle_invalid_output(request, error):
    return JSONResponse({"detail": str(error)}, status_code=422)
