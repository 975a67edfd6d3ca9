"""Work that goes on after its call has been answered: jobs, and slow calls."""
