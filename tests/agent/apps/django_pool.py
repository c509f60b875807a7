"""A Django service on psycopg's pool, with Sentry, that sheds what is worth under 5. FORM picks the adapter."""

import os

import sentry_sdk
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import JsonResponse
from django.urls import path

from tests.agent.probes import start_shedding
from tidewise import Agent

POOL = 3
reported = []
sentry_sdk.init("http://key@127.0.0.1:1/1", before_send=lambda event, _: reported.append(event))  # none is sent

agent = Agent("django", target_ms=5000)
depth, middleware = agent.knob("depth", [1, 2]), agent.django() if os.environ["FORM"] == "middleware" else None
start_shedding(agent)


def search(request):
    with connection.cursor() as cursor:
        cursor.execute("select 1")
    with depth.choose(value=float(request.GET["value"])) as tier:
        return JsonResponse({"tier": tier, "reported": len(reported)})


def choosing_middleware(get_response):
    return lambda request: search(request) if request.path == "/early" else get_response(request)


urlpatterns = [path("search", search), path("healthz", lambda _: JsonResponse({})), path("broken", lambda _: 1 / 0)]
database = {"ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "USER": "tidewise", "NAME": "postgres"}
database |= {"PORT": os.environ["PORT"], "OPTIONS": {"pool": {"min_size": POOL, "timeout": 3}}, "ATOMIC_REQUESTS": True}
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    SECRET_KEY="for a test",
    DATABASES={"default": database},
    MIDDLEWARE=[f"{__name__}.middleware"] * bool(middleware) + [f"{__name__}.choosing_middleware"],
)


def asgi():
    return get_asgi_application() if middleware else agent.asgi(get_asgi_application())


def wsgi():
    return get_wsgi_application() if middleware else agent.wsgi(get_wsgi_application())
