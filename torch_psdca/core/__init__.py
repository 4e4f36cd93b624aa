"""Small parts that all layers share: weights, random streams, ranks and linear algebra."""
