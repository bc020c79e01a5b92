compiler: str
cuda_version: str
cuda_architectures: str

def instruction_sets() -> list[str]: ...
