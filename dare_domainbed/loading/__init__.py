"""The fast loader: DomainBed's augmentation, at a fraction of the processor time.

A `recipes.Recipe` says what a torchvision transform does. `draws` makes each image's random
choices, `decoding` reads its file, and `pixels` applies the choices. A `feed.Feed` runs those in
one `pool` of workers, which share the decoded images in `held`, within a `budget`. The `loaders`
ask the feed for batches.

OpenCV is an extra, so other packages get their feed from `choice.open_feed`.
"""
