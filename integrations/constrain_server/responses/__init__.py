"""The `/v1/responses` route. Requests are converted to chat requests; only the response differs."""
