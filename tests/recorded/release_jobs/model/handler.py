import os


class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, data):
        return {"echo": data["inputs"], "by": os.environ["ANSWERED_BY"]}
