"""From sizes to passes on ranks, and the limit of memory that they keep to. No framework is involved."""
