import pytest
from fastapi.testclient import TestClient

import constrain
import desk
import web
from constrain.testing import FakeModel


@pytest.fixture
def script_replies(monkeypatch):
    def install_fake_model(*replies):
        fake_model = FakeModel(replies)
        monkeypatch.setattr(desk, "load_model", lambda: fake_model)
        return fake_model

    return install_fake_model


def test_triage_message_returns_ticket(script_replies):
    fake_model = script_replies({"topic": "refund", "order_number": 4711})
    assert desk.triage_message("My money back for 4711, please.").order_number == 4711
    assert "My money back" in fake_model.prompts[0]


def test_triage_message_raises_on_truncated_number(script_replies):
    script_replies(*[{"topic": "refund", "order_number": 471100}] * 3)
    with pytest.raises(constrain.SpoiledValue):
        desk.triage_message("My money back for 471100, please.")


def test_get_days_until_queries_policy(script_replies):
    fake_model = script_replies({"days": 14})
    assert desk.get_days_until("refund") == 14
    assert desk.POLICY in fake_model.prompts[0]


def test_triage_route_returns_ticket(script_replies):
    ticket = {"topic": "delivery", "order_number": 1234}
    script_replies(ticket)
    response = TestClient(web.app).post("/triage", params={"message": "Where is 1234?"})
    assert response.json() == ticket
