"""The page on which a run is followed in a browser, and its server.

- `server.py`: `PageServer`, which takes the port and runs the rest in a thread
- `connections.py`: that thread's event loop, with its limits on connections and on processor time
- `routes.py`: the token's check, and the answer to each route
- `subject.py`: what the routes need to know of a run, and the answers for a run of ckpt's own.
  `jobs/watched_model.py` has those for a model that DeepFaceLab trains
- `charts.py`: any range of the loss history, reduced to charts
- `static/`: the page. It holds nothing about a model, and its script asks the routes for that
"""
