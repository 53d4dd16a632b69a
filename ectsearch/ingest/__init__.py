"""Read ROOT, HDF5 and Parquet files as jets, and prepare data sets from them."""
