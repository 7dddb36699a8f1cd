"""The packaged MONAI bundles: configs only."""
