//! Lowers a Sinter graph to a plan of fused launches.
