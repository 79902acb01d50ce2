"""Every private name of torch that we use, each in one place, so that a new release of torch is checked here.

`core` needs only `import torch`. Importing `dynamo` or `inductor` takes about a second more.
"""
