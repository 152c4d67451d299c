from sb3_neuroflow.cli import main

if __name__ == "__main__":
    main()
