from pyops.bench import allocator

allocator.give_torch_huge_pages()
