"""Turning what people have into what a fit takes: names, data frames, texts and images."""
