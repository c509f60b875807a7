"""The controller over HTTP. Routes are thin: they check a request's shape and hand it on."""
